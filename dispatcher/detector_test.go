package dispatcher

import (
	"maps"
	"testing"
	"time"
)

func TestWhenSilentNodesTimeOut(t *testing.T) {
	const always = 1000
	// Times are in seconds from the start of the leader, whose node is "self". The timeout is 5.
	type node struct{ heardUntil, heardAgain, awayUntil int }
	for name, c := range map[string]struct {
		nodes  map[string]node
		paused [2]int         // the leader does not run between these
		want   map[string]int // when each node times out
	}{
		"one node times out from its last heartbeat": {
			nodes: map[string]node{"a": {heardUntil: 10}, "b": {heardUntil: always}},
			want:  map[string]int{"a": 15},
		},
		"a new leader grants a fresh timeout": {
			nodes: map[string]node{"a": {heardUntil: -100}, "b": {heardUntil: always}},
			want:  map[string]int{"a": 5},
		},
		"the only other node is no mass silence": {
			nodes: map[string]node{"self": {heardUntil: always}, "a": {heardUntil: 10}},
			want:  map[string]int{"a": 15},
		},
		"half of the others are no mass silence": {
			nodes: map[string]node{"a": {heardUntil: 10}, "b": {heardUntil: 10}, "c": {heardUntil: always}, "d": {heardUntil: always}},
			want:  map[string]int{"a": 15, "b": 15},
		},
		"mass silence is believed only after a minute": {
			nodes: map[string]node{"self": {heardUntil: always}, "a": {heardUntil: 10}, "b": {heardUntil: 10}, "c": {heardUntil: always}},
			want:  map[string]int{"a": 73, "b": 73},
		},
		"nodes that fall silent a heartbeat apart are a mass silence": {
			nodes: map[string]node{
				"a": {heardUntil: 10, heardAgain: 40},
				"b": {heardUntil: 11, heardAgain: 40},
				"c": {heardUntil: 12, heardAgain: 40},
			},
		},
		"after mass silence the slow have a fresh timeout, and the dead no more": {
			nodes: map[string]node{
				"a": {heardUntil: 10, heardAgain: 30}, "b": {heardUntil: 10, heardAgain: 30}, "c": {heardUntil: 10, heardAgain: 30},
				"slow": {heardUntil: 10, heardAgain: 34}, "dead": {heardUntil: 10},
			},
			want: map[string]int{"dead": 35},
		},
		"a leader that was paused blames nobody": {
			nodes: map[string]node{
				"a":    {heardUntil: 10, heardAgain: 32},
				"dead": {heardUntil: 10},
				"self": {heardUntil: 10, heardAgain: 31},
			},
			paused: [2]int{10, 30},
			want:   map[string]int{"dead": 35},
		},
		"nodes that shut down cleanly have longer, and are no mass silence": {
			nodes: map[string]node{"a": {heardUntil: 10, awayUntil: 40}, "b": {heardUntil: 10, awayUntil: 45}, "c": {heardUntil: 20}},
			want:  map[string]int{"a": 40, "b": 45, "c": 25},
		},
	} {
		t.Run(name, func(t *testing.T) {
			at := func(second int) time.Time { return simEpoch.Add(time.Duration(second) * time.Second) }
			detector := failureDetector{self: "self", resetAt: at(0)}
			got := map[string]int{}
			for now := range 200 {
				if now > c.paused[0] && now < c.paused[1] {
					continue
				}
				var ready []readyNode
				for name, n := range c.nodes {
					if _, timedOut := got[name]; timedOut {
						continue
					}
					heard := min(now, n.heardUntil)
					if n.heardAgain > 0 && now >= n.heardAgain {
						heard = now
					}
					ready = append(ready, readyNode{name: name, timeout: 5 * time.Second, lastHeard: at(heard), awayUntil: at(n.awayUntil)})
				}
				timedOut, _ := detector.check(ready, at(now))
				for _, n := range timedOut {
					got[n.name] = now
				}
			}
			if !maps.Equal(got, c.want) {
				t.Errorf("the nodes timed out at %v, want %v", got, c.want)
			}
		})
	}
}
