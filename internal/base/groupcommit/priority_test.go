package groupcommit

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestYieldWaitsForUrgentWorkForASecondAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var gate PriorityGate
		for _, c := range []struct{ urgent, want time.Duration }{
			{0, 0},
			{time.Millisecond, time.Millisecond},
			{time.Hour, maxYield},
		} {
			go gate.RunUrgent(func() { time.Sleep(c.urgent) })
			synctest.Wait()

			began := time.Now()
			gate.Yield()
			if waited := time.Since(began); waited != c.want {
				t.Errorf("with urgent work of %s it waited for %s, want %s", c.urgent, waited, c.want)
			}
			time.Sleep(2 * time.Hour) // This lets the urgent work end.
		}
	})
}

func TestAllThatYieldGoOnTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var gate PriorityGate
		go gate.RunUrgent(func() { time.Sleep(time.Hour) })
		synctest.Wait()

		began := time.Now()
		go gate.Yield()
		time.Sleep(maxYield / 2)
		gate.Yield()
		if waited := time.Since(began); waited != maxYield {
			t.Errorf("the second went on %s after the first began to wait", waited)
		}
		time.Sleep(time.Hour)
	})
}
