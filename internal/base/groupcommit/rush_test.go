package groupcommit

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkYieldsToARushForASecondAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r Rush
		for rush, want := range map[time.Duration]time.Duration{0: 0, time.Millisecond: time.Millisecond, time.Hour: longestYield} {
			go r.Do(func() { time.Sleep(rush) })
			synctest.Wait()
			began := time.Now()
			if r.Yield(); time.Since(began) != want {
				t.Errorf("in a rush of %s it yielded for %s, want %s", rush, time.Since(began), want)
			}
			time.Sleep(2 * time.Hour)
		}
	})
}
