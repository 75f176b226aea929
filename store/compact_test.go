package store

import (
	"slices"
	"testing"
)

func TestTheLastCompactionWaitsForTheEndOfABurst(t *testing.T) {
	const burst = 10 // seconds
	due := dueAfterGrowth
	var seconds []int
	for second := range 2 * burst {
		if due.ready(second >= burst) {
			due--
			seconds = append(seconds, second)
		}
	}
	if want := []int{0, 1, burst}; !slices.Equal(seconds, want) {
		t.Errorf("compactions come in seconds %v, want %v", seconds, want)
	}
}
