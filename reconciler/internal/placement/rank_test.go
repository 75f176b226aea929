package placement

import "testing"

// Take a spread of weight 50 over three racks, and an affinity of weight 30 for one
// of them. With a fifth of the copies, that rack is worth exactly what an empty one is.
func TestRoundingDoesNotSplitATie(t *testing.T) {
	for count := 1.0; count <= 1000; count++ {
		target, actual := count/3, count/5
		preferred := roundPreference(30 + 50*(target-actual)/target)
		empty := roundPreference(50 * target / target)
		if preferred != empty {
			t.Fatalf("with %v copies, %v and %v differ", count, preferred, empty)
		}
	}
}
