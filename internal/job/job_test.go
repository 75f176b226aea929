package job

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/testing/protocmp"

	"muster/internal/job/render"
	"muster/internal/testing/expect"
	"muster/pb"
)

// These put fields, in protobuf's text format, inside the least that a job needs around them.
func inJob(fields string) string {
	return `name: "j" ` + fields + ` groups { name: "g" tasks { name: "t" raw_exec { command: "true" } } }`
}

func inGroup(fields string) string {
	return `name: "j" groups { name: "g" tasks { name: "t" raw_exec { command: "true" } } ` + fields + ` }`
}

func inTask(fields string) string {
	return `name: "j" groups { name: "g" tasks { name: "t" raw_exec { command: "true" } ` + fields + ` } }`
}

func inDocker(fields string) string {
	return `name: "j" groups { name: "g" tasks { name: "t" docker { image: "app" ` + fields + ` } } }`
}

func parseSpec(t *testing.T, text string) *pb.JobSpec {
	t.Helper()
	spec := &pb.JobSpec{}
	expect.NoError(t, prototext.Unmarshal([]byte(text), spec))
	return spec
}

// complete completes a spec in which the zeros at those paths are given.
func complete(t *testing.T, text string, given ...Path) (*pb.JobSpec, Report) {
	t.Helper()
	draft := NewDraft(parseSpec(t, text))
	draft.Settings.Give(given...)
	return draft.Spec, Complete(draft.Spec, draft.Settings)
}

func mustComplete(t *testing.T, text string, given ...Path) *pb.JobSpec {
	t.Helper()
	spec, report := complete(t, text, given...)
	if len(report.Errors) > 0 {
		t.Fatal(report.Errors)
	}
	return spec
}

func expectEqual(t *testing.T, want, got proto.Message) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Error(diff)
	}
}

func TestDefaultsOfAService(t *testing.T) {
	want := parseSpec(t, `
		name: "j" namespace: "default" type: service priority: 50
		groups {
			name: "g" count: 1
			reschedule { delay { seconds: 30 } delay_function: exponential max_delay { seconds: 3600 } unlimited: true }
			update {
				max_parallel: 1 health_check: checks
				min_healthy_time { seconds: 10 } healthy_deadline { seconds: 300 } progress_deadline { seconds: 600 }
			}
			migrate { max_parallel: 1 health_check: checks min_healthy_time { seconds: 10 } healthy_deadline { seconds: 300 } }
			disconnect { lost_after { seconds: 120 } replace: true reconcile: best_score }
			tasks {
				name: "t" raw_exec { command: "true" }
				resources { cpu: 100 memory: 300 }
				restart { attempts: 2 interval { seconds: 1800 } delay { seconds: 15 } mode: fail }
				kill_signal: "SIGINT" kill_timeout { seconds: 5 }
				logs { max_files: 10 max_file_size: 10 }
			}
		}`)
	expectEqual(t, want, mustComplete(t, inJob("")))
}

func TestZeroStandsOnlyIfItIsGiven(t *testing.T) {
	for _, c := range []struct {
		text string
		path Path
		get  func(*pb.Group) any
		// These are the values if the field is absent, and if it is given as zero.
		absent, given any
	}{
		{inJob(""), "groups[0].count", func(g *pb.Group) any { return g.Count }, 1, 0},
		{inJob(""), "groups[0].update.max_parallel", func(g *pb.Group) any { return g.Update.MaxParallel }, 1, 0},
		{inJob(""), "groups[0].disconnect.replace", func(g *pb.Group) any { return g.Disconnect.Replace }, true, false},
		{inJob(""), "groups[0].reschedule.unlimited", func(g *pb.Group) any { return g.Reschedule.Unlimited }, true, false},
		{inJob(""), "groups[0].reschedule.attempts", func(g *pb.Group) any { return g.Reschedule.Unlimited }, true, false},
		{inJob("type: batch"), "groups[0].reschedule.attempts", func(g *pb.Group) any { return g.Reschedule.Attempts }, 1, 0},
		{inJob(""), "groups[0].tasks[0].restart.attempts", func(g *pb.Group) any { return g.Tasks[0].Restart.Attempts }, 2, 0},
	} {
		absent, given := c.get(mustComplete(t, c.text).Groups[0]), c.get(mustComplete(t, c.text, c.path).Groups[0])
		if fmt.Sprint(absent, given) != fmt.Sprint(c.absent, c.given) {
			t.Errorf("%s: got %v if it is absent, and %v if it is given", c.path, absent, given)
		}
	}
}

func TestErrorsHaveTheirPaths(t *testing.T) {
	const task = "groups[0].tasks[0]"
	for _, c := range []struct {
		text  string
		given Path
		want  string
	}{
		{`name: "j"`, "", "the job has nothing to run"},
		{`name: " j"`, "", `name: " j" cannot be a name`},
		{inJob(""), "namespace", `namespace: "" cannot be a namespace`},
		{inJob("priority: 101"), "", "priority: priority must be a whole number from 1 to 100"},
		{inJob("type: 9"), "", "type: type cannot be 9"},
		{inJob(`periodic { crons: "@daily" }`), "", "periodic: periodic is for work that ends"},
		{inJob(`type: batch periodic { crons: "x" }`), "", "periodic.crons: "},
		{inJob(`type: batch after { jobs: "j" }`), "", "after.jobs: the job would have to run after itself"},
		{inJob(`notify { url: "ftp://a" }`), "", "notify[0].url: url must begin with"},
		{inJob(`groups { name: "g" tasks { name: "t" exec { command: "a" } } }`), "", `groups[1]: the name "g" is used twice`},
		{inJob(strings.Repeat("groups {} ", 100)), "", "groups: there are more than 100 groups"},

		{inGroup("count: 1000001"), "", "groups[0].count: count must be a whole number from 0 to 1000000"},
		{inGroup("reschedule { delay { nanos: 1 } }"), "", "groups[0].reschedule.delay: delay must be from 1s to ten years"},
		{inGroup("update { min_healthy_time { seconds: 400 } }"), "", "groups[0].update.healthy_deadline: no alloc could ever"},
		{inGroup("disconnect { lost_after {} stop_on_client_after { seconds: 5 } }"), "", "cut off, and lost_after waits for them"},
		{inGroup(`constraints { attribute: "${meta.a}" }`), "", `groups[0].constraints[0].value: the setting "value" is required`},
		{inGroup(`constraints { operator: "~" }`), "", `groups[0].constraints[0].operator: there is no operator "~"`},
		{inGroup(`affinities { when { operator: "distinct_hosts" value: "false" } }`), "", "groups[0].affinities[0]: an affinity cannot"},
		{inGroup(`spreads { attribute: "${meta.a}" targets { key: "a" value: 101 } }`), "", "groups[0].spreads[0].targets: "},
		{inGroup(`ports { name: "a" static: 1 } ports { name: "b" static: 1 }`), "", "groups[0].ports[1].static: port 1 is asked for twice"},
		{inGroup(`network { bridge: true hostname: "h" }`), "", "groups[0].network.hostname: hostname is for containers"},
		{inGroup(`services { open_to: "other" }`), "", "groups[0].services[0].open_to: open_to is for a group on the private network"},
		{inGroup(`network { bridge: true } services { open_to: "a b" }`), "", "groups[0].services[0].open_to: "},
		{inGroup(`services { port: "web" }`), "", `groups[0].services[0].port: the group has no port "web"`},
		{inGroup(`services { checks { type: tcp } }`), "", "groups[0].services[0].checks[0]: the tcp check needs a port"},
		{inGroup(strings.Repeat("services {} ", 101)), "", "groups[0].services[100]: a group or a task can declare at most 100"},
		{inGroup(`tasks { name: "u" }`), "", `groups[0].tasks[1].driver: the setting "driver" is required`},
		{inGroup(`tasks { name: "u" exec {} }`), "", `groups[0].tasks[1].exec.command: the setting "command" is required`},

		{inTask("resources {}"), task + ".resources.memory", task + ".resources.memory: memory must be a whole number from 1 to"},
		{inTask("resources { memory_max: 200 }"), "", task + ".resources.memory_max: memory_max must be at least"},
		{inTask(`env { key: "A=B" }`), "", task + `.env: "A=B" cannot be the name of a variable in env`},
		{inTask(`env { key: "A" value: "\000" }`), "", task + ".env: env cannot hold a NUL character"},
		{inTask(`artifacts { source: "file:///etc" }`), "", task + ".artifacts[0].source: source must be an http or https URL"},
		{inTask(`templates { data: "a" destination: "../b" }`), "", task + `.templates[0].destination: "../b" leaves the task's directory`},

		{inDocker("oom_score_adj: 1001"), "", task + ".docker.oom_score_adj: oom_score_adj must be a whole number from 0 to 1000"},
		{inDocker(`cap_add: "FLY"`), "", task + `.docker.cap_add: Linux has no capability "FLY"`},
		{inDocker(`pid_mode: "container:a"`), "", task + ".docker.pid_mode: pid_mode cannot be"},
		{inDocker(`ports: "web"`), "", task + `.docker.ports[0]: the group has no port "web"`},
		{inDocker(`mounts { type: task source: "../../a" target: "/a" }`), "", task + ".docker.mounts[0].source: "},
	} {
		_, report := complete(t, c.text, c.given)
		if len(report.Errors) != 1 || !strings.Contains(report.Errors[0].String(), c.want) {
			t.Errorf("%.200s\ngot %v, want only %q", c.text, report.Errors, c.want)
		}
	}
}

func TestWhatHasNoEffectIsDroppedWithAWarning(t *testing.T) {
	for _, c := range []struct {
		with, without string
		want          Path
	}{
		{"type: batch " + inGroup("update { canary: 1 }"), inJob("type: batch"), "groups[0].update"},
		{"type: sysbatch " + inGroup("reschedule { attempts: 1 }"), inJob("type: sysbatch"), "groups[0].reschedule"},
		{"type: system " + inGroup("spreads {}"), inJob("type: system"), "groups[0].spreads"},
		{inGroup("update { stagger { seconds: 1 } }"), inJob(""), "groups[0].update.stagger"},
		{inDocker("cpu_cfs_period: 1000"), inDocker(""), "groups[0].tasks[0].docker.cpu_cfs_period"},
		{
			inGroup(`services { port: "80" checks { type: tcp tls: true } }`),
			inGroup(`services { port: "80" checks { type: tcp } }`),
			"groups[0].services[0].checks[0].tls",
		},
	} {
		got, report := complete(t, c.with)
		if len(report.Errors) > 0 || len(report.Warnings) != 1 || report.Warnings[0].Path != c.want {
			t.Errorf("%s: got %+v", c.want, report)
		}
		expectEqual(t, mustComplete(t, c.without), got)
	}
}

func TestValuesGetTheirStoredForm(t *testing.T) {
	for _, c := range []struct {
		wrap          func(string) string
		typed, stored string
	}{
		{inTask, `kill_signal: " term"`, `kill_signal: "SIGTERM"`},
		{inTask, `templates { data: "a" destination: "${NOMAD_ALLOC_DIR}/x/../a" }`, `templates { data: "a" destination: "alloc/a" }`},
		{inDocker, `cap_add: "cap_net_admin" uts_mode: "private"`, `cap_add: "NET_ADMIN"`},
		{inDocker, `mounts { type: host source: "./a" target: "/a" }`, `mounts { type: task source: "a" target: "/a" }`},
		{inGroup, `services { name: "${BASE}" task: "t" }`, `services { name: "j-g-t" task: "t" }`},
		{inGroup, `network { dns {} } ephemeral_disk {} constraints { operator: "distinct_hosts" value: "false" }`, ""},
	} {
		expectEqual(t, mustComplete(t, c.wrap(c.stored)), mustComplete(t, c.wrap(c.typed)))
	}
}

func TestProblemsUseTheDocumentsWords(t *testing.T) {
	spec := parseSpec(t, inGroup("disconnect { lost_after {} stop_on_client_after { seconds: 5 } } "+
		`tasks { name: "u" exec { command: "a" } resources { memory_max: 1 } }`))
	report := Complete(spec, Settings{
		"groups[0].disconnect.lost_after":         {Presence: Given, Line: 7},
		"groups[0].tasks[1].resources.memory_max": {Presence: Given, Name: "mem_limit"},
	})
	expect.Contains(t, fmt.Sprint(report.Errors), "line 7 waits for them", "mem_limit must be at least")
}

func TestErrorsOfTheReaderAreNotEchoed(t *testing.T) {
	for text, settings := range map[string]Settings{
		`name: "j"`:                            {"": {Incomplete: true}},
		inGroup(`tasks { name: "u" exec {} }`): {"groups[0].tasks[1].exec.command": {Presence: NoValue}},
		inGroup("constraints {}"):              {"groups[0].constraints[0]": {Incomplete: true}},
	} {
		if report := Complete(parseSpec(t, text), settings); len(report.Errors) > 0 {
			t.Errorf("%s: got %v", text, report.Errors)
		}
	}
}

func TestProblemsThatAReaderMayPlaceItself(t *testing.T) {
	for text, want := range map[string]Kind{
		inTask("lifecycle {}"):                                 Missing,
		inTask(`payload_file: "in"`):                           NotAllowed,
		inTask(`user: "` + strings.Repeat("x", MaxSize) + `"`): TooLarge,
	} {
		_, report := complete(t, text)
		if !slices.ContainsFunc(report.Errors, func(p Problem) bool { return p.Kind == want }) {
			t.Errorf("%.200s: got %v", text, report.Errors)
		}
	}

	_, report := complete(t, inTask(`templates { destination: "a" data: "\n{{ nothing }}" }`))
	if fault, ok := errors.AsType[*render.Error](report.Errors[0].Cause); !ok || fault.Line != 2 {
		t.Errorf("got %+v", report.Errors)
	}
}

func TestDraftOfCompletesToTheSameSpec(t *testing.T) {
	groups := []string{"", "update {}", "ephemeral_disk { sticky: true }", "disconnect { stop_on_client_after { seconds: 5 } }"}
	zeros := []Path{"groups[0].update.max_parallel", "groups[0].reschedule.attempts", "groups[0].tasks[0].restart.attempts"}
	for _, jobType := range []string{"service", "system", "batch", "sysbatch"} {
		for _, fields := range groups {
			for _, given := range [][]Path{nil, zeros} {
				want := mustComplete(t, "type: "+jobType+" "+inGroup(fields), given...)
				draft := DraftOf(want)
				if report := Complete(draft.Spec, draft.Settings); len(report.Errors)+len(report.Warnings) > 0 {
					t.Errorf("a %s job with %q: %+v", jobType, fields, report)
				}
				expectEqual(t, want, draft.Spec)
			}
		}
	}
}

func TestCheckDue(t *testing.T) {
	spec := mustComplete(t, inJob(`type: batch periodic { crons: "@daily" expires_at { seconds: 1000000 } }`))
	expect.NoError(t, CheckDue(spec, time.Unix(0, 0)))
	expect.Contains(t, fmt.Sprint(CheckDue(spec, time.Unix(1000000, 0))), "never fires again")
	expect.NoError(t, CheckDue(mustComplete(t, inJob("")), time.Unix(0, 0)))
}

func TestPath(t *testing.T) {
	path := Path("").Field("groups").Index(0).Field("count")
	var ancestors []Path
	for p := path; p != ""; p = p.Parent() {
		ancestors = append(ancestors, p)
	}
	if !slices.Equal(ancestors, []Path{"groups[0].count", "groups[0]", "groups"}) || path.Base() != "count" {
		t.Errorf("got %q, with the base %q", ancestors, path.Base())
	}
}

// The tables name fields as text, so this is what notices a misspelt or renamed one.
func TestLimitsAreOfFieldsThatExist(t *testing.T) {
	for _, table := range []map[string]Limit{limits, dockerLimits} {
		for key := range table {
			if _, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName("muster.v1." + key)); err != nil {
				t.Errorf("%s: %v", key, err)
			}
		}
	}
}
