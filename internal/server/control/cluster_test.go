package control

import (
	"fmt"
	"testing"
	"time"

	"muster/internal/testing/expect"
)

func TestClockWarningsBlameTheLeaderWhenMostDiffer(t *testing.T) {
	one := map[string]time.Duration{"b": 90 * time.Second}
	expect.Contains(t, fmt.Sprint(clockWarnings(one, "a", 3)), "node b is 90s ahead", "NTP")
	most := map[string]time.Duration{"b": -3 * time.Hour, "c": -3 * time.Hour}
	expect.Contains(t, fmt.Sprint(clockWarnings(most, "a", 3)), "node c is 3h behind", "look first at the clock of a")
}
