package specdiff

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/job/redact"
	"muster/pb"
)

func spec() *pb.JobSpec {
	return &pb.JobSpec{Name: "web", Groups: []*pb.Group{{
		Name: "app", Count: 2,
		Update: &pb.Update{MaxParallel: 1}, Reschedule: &pb.Reschedule{Unlimited: true},
		Ports:    []*pb.Port{{Name: "http"}, {Name: "admin"}},
		Services: []*pb.Service{{Name: "s", Port: "http"}, {Name: "s", Port: "admin"}},
		Tasks: []*pb.Task{{
			Name: "main", Driver: &pb.Task_RawExec{RawExec: &pb.RawExec{Command: "serve", Args: []string{"a"}}},
			Env: map[string]string{"A": "1"}, Resources: &pb.Resources{Memory: 64}, Restart: &pb.Restart{Mode: pb.Restart_fail},
		}, {Name: "side", KillSignal: "SIGINT"}},
	}}}
}

func describe(diff []*pb.FieldDiff) string {
	show := func(value *string) string {
		if value == nil {
			return "unset"
		}
		return *value
	}
	var lines []string
	for _, d := range diff {
		line := fmt.Sprintf("%s: %s -> %s", strings.TrimPrefix(d.Path, `group["app"].`), show(d.Old), show(d.New))
		if d.Replaces {
			line += " replaces"
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "\n")
}

func TestChangeIsInPlaceOrReplaces(t *testing.T) {
	minute := durationpb.New(time.Minute)
	for _, c := range []struct {
		change func(*pb.Group)
		want   string
	}{
		{func(g *pb.Group) { slices.Reverse(g.Tasks); slices.Reverse(g.Ports) }, ``},
		{func(g *pb.Group) { g.Count = 5 }, `count: 2 -> 5`},
		{func(g *pb.Group) { g.Count = 0 }, `count: 2 -> 0`},
		{func(g *pb.Group) { g.Update.MaxParallel = 3 }, `update.max_parallel: 1 -> 3`},
		{func(g *pb.Group) { g.Reschedule.Delay = minute }, `reschedule.delay: unset -> "1m"`},
		{func(g *pb.Group) { g.ShutdownDelay = minute }, `shutdown_delay: unset -> "1m"`},
		{func(g *pb.Group) { g.Services[1].Port = "80" }, `service["s#2"].port: "admin" -> "80"`},
		{func(g *pb.Group) { g.Tasks[0].KillTimeout = minute }, `task["main"].kill_timeout: unset -> "1m"`},
		{func(g *pb.Group) { g.Tasks[0].Restart.Attempts = 1 }, `task["main"].restart.attempts: unset -> 1`},
		{func(g *pb.Group) { g.Tasks[1].KillSignal = "SIGHUP" }, `task["side"].kill_signal: "SIGINT" -> "SIGHUP"`},

		{
			func(g *pb.Group) { g.Tasks[0].GetRawExec().Args = []string{"a", "b c"} },
			`task["main"].config.args: ["a"] -> ["a", "b c"] replaces`,
		},
		{func(g *pb.Group) { g.Tasks[0].Env["count"] = "" }, `task["main"].env.count: unset -> "" replaces`},
		{func(g *pb.Group) { g.Tasks[0].Env = nil }, `task["main"].env.A: "1" -> unset replaces`},
		{func(g *pb.Group) { g.Tasks[0].Resources.Memory = 128 }, `task["main"].resources.memory: 64 -> 128 replaces`},
		{func(g *pb.Group) { g.Services[0].CanaryTags = []string{"new"} }, `service["s"].canary_tags: unset -> ["new"]`},
		{func(g *pb.Group) { g.Tasks[0].User = "app" }, `task["main"].user: unset -> "app" replaces`},
		{func(g *pb.Group) { g.Network = &pb.Network{Bridge: true} }, `network.bridge: unset -> true replaces`},
		{func(g *pb.Group) { g.Volumes = []*pb.Volume{{Name: "v", Source: "s"}} }, `volume["v"].source: unset -> "s" replaces`},
		{
			func(g *pb.Group) { g.Tasks[0].Templates = []*pb.Template{{Destination: "local/a", Data: "x"}} },
			`task["main"].template["local/a"].data: unset -> "x" replaces`,
		},
		{
			func(g *pb.Group) {
				g.Tasks[1].Driver = &pb.Task_Docker{Docker: &pb.Docker{Auth: &pb.RegistryAuth{Password: "secret"}}}
			},
			`task["side"].driver: unset -> "docker" replaces` + "\n" + `task["side"].config.auth.password: unset -> (hidden) replaces`,
		},
		{func(g *pb.Group) { g.Ports = g.Ports[:1] }, `port["admin"]: {} -> unset replaces`},
		{
			func(g *pb.Group) {
				g.Count = 3
				g.Tasks[0].Env["A"] = "2"
			},
			"count: 2 -> 3\n" + `task["main"].env.A: "1" -> "2" replaces`,
		},
	} {
		old, next := spec(), spec()
		c.change(next.Groups[0])
		if got := describe(Diff(old, next, redact.Of(&pb.Version{Spec: old}, &pb.Version{Spec: next}))); got != c.want {
			t.Errorf("got  %s\nwant %s", got, c.want)
		}
		if got := NeedsReplacement(old.Groups[0], next.Groups[0]); got != strings.HasSuffix(c.want, "replaces") {
			t.Errorf("%s: the alloc must be replaced: %t", c.want, got)
		}
		if !proto.Equal(old, spec()) {
			t.Errorf("%s: comparing changed the spec", c.want)
		}
	}
}

func TestGroupThatComesOrGoesHasNothingToReplace(t *testing.T) {
	for _, diff := range [][]*pb.FieldDiff{Diff(nil, spec(), nil), Diff(spec(), &pb.JobSpec{Name: "web"}, nil)} {
		if got := describe(diff); !strings.Contains(got, `task["main"].config.command`) || strings.Contains(got, "replaces") {
			t.Errorf("got:\n%s", got)
		}
	}
}

// Before it replaces such a task, the leader waits out the kill_timeout that it
// knows. The keeper goes by the one that it was given, so the two must not differ.
func TestKillTimeoutReplacesATaskWithStopOnClientAfter(t *testing.T) {
	old := spec().Groups[0]
	old.Disconnect = &pb.Disconnect{StopOnClientAfter: durationpb.New(time.Minute)}
	next := proto.CloneOf(old)
	next.Tasks[0].KillTimeout = durationpb.New(time.Second)
	if !NeedsReplacement(old, next) {
		t.Error("the change applies in place")
	}
}
