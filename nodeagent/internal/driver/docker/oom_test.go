package docker

import (
	"testing"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/events"

	"muster/nodeagent/internal/cgroup"
	"muster/pb"
)

func TestWhatAKillForMemoryIsPutDownTo(t *testing.T) {
	boot := time.Unix(1e9, 0)
	killed := boot.Add(100 * time.Second)
	record := func(text string) string {
		return "6,1207,100000000,-;oom-kill:nodemask=(null)," + text + ",pid=7,uid=0\n"
	}
	var (
		atLimit    = record("oom_memcg=/docker/4f1c,task_memcg=/docker/4f1c,task=dd")
		onHost     = record("global_oom,task_memcg=/system.slice/docker-4f1c.scope,task=dd")
		inParent   = record("oom_memcg=/docker,task_memcg=/docker/4f1c,task=dd")
		ofSibling  = record("oom_memcg=/docker,task_memcg=/docker/9999,task=dd")
		ofStranger = record("oom_memcg=/other,task_memcg=/other,task=/docker/4f1c")
	)
	type verdict struct{ oom, host, outlived bool }
	for name, c := range map[string]struct {
		record string
		seen   oomKill
		alarm  bool
		code   int
		after  time.Duration
		want   verdict
	}{
		"nothing":                          {code: 137},
		"another's kill":                   {record: ofStranger},
		"its limit":                        {record: atLimit, want: verdict{oom: true}},
		"the host":                         {record: onHost, want: verdict{oom: true, host: true}},
		"a group above it":                 {record: inParent, alarm: true, want: verdict{oom: true, host: true}},
		"an alarm for a sibling":           {record: ofSibling, alarm: true},
		"an alarm that the kernel omitted": {record: ofStranger, alarm: true, want: verdict{oom: true}},
		"its cgroup alone":                 {seen: oomKill{cause: cgroup.OOMOnHost, time: killed}, want: verdict{oom: true, host: true}},
		"long before its end":              {record: atLimit, code: 137, after: time.Hour, want: verdict{oom: true, outlived: true}},
		"at an unknown time":               {seen: oomKill{cause: cgroup.OOMAtLimit}, code: 1, want: verdict{oom: true, outlived: true}},
		"a command": {
			record: atLimit, seen: oomKill{cause: cgroup.OOMAtLimit, time: killed, ofCommand: true}, code: 1,
			want: verdict{oom: true, outlived: true},
		},
		"the task, beside a command": {
			record: atLimit, seen: oomKill{cause: cgroup.OOMAtLimit, time: killed, ofCommand: true}, code: 137,
			want: verdict{oom: true},
		},
	} {
		var kills []kernelKill
		if kill, ok := parseKernelKill(c.record, func() time.Time { return boot }); ok {
			kills = append(kills, kill)
		}
		var history []events.Message
		if c.alarm {
			history = append(history, events.Message{Action: events.ActionOOM, TimeNano: killed.UnixNano()})
		}
		exit := exitWithCode(c.code)
		exit.Time = pb.Time(killed.Add(c.after))

		state := container.InspectResponse{ID: "4f1c", State: &container.State{OOMKilled: c.alarm}}
		lastOOMKill(state, kills, c.seen, history).noteIn(exit)
		if got := (verdict{oom: exit.OutOfMemory, host: exit.HostOutOfMemory, outlived: exit.OutlivedKill}); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
