package taskenv

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"muster/internal/job"
	"muster/internal/job/constraint"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

func params() Params {
	return Params{
		Node: constraint.Node{Name: "a", Info: &pb.NodeInfo{Address: "192.0.2.1:7460", Datacenter: "dc1"}},
		Assignment: &pb.Assignment{
			Alloc:  "0123456789ab",
			Placed: &pb.Placed{Index: 2, Ports: map[string]uint32{"web-ui": 20080}, Run: "r1", Starts: 3},
			Run:    &pb.RunInput{Meta: map[string]string{"given": "${NOMAD_DC}"}},
		},
		Job:   &pb.JobSpec{Name: "shop", Namespace: "default"},
		Group: &pb.Group{Name: "app", Ports: []*pb.Port{{Name: "web-ui", To: 80}}},
		Task: &pb.Task{
			Name:      "main",
			Resources: &pb.Resources{Memory: 64},
			Meta:      map[string]string{"site": "in ${NOMAD_DC}"},
			Env:       map[string]string{"URL": "http://${NOMAD_ADDR_web-ui}/?key=${KEY}", "OTHER": "${URL}"},
		},
		Attempt: 1,
		Dir:     allocdir.For("/data", "0123456789ab").Task("main"),
	}
}

func wantVariables(t *testing.T, env *Env, want ...string) {
	t.Helper()
	for _, variable := range want {
		if !slices.Contains(env.List(), variable) {
			t.Errorf("%s is missing from %q", variable, env.List())
		}
	}
}

func TestATaskGetsItsVariables(t *testing.T) {
	wantVariables(t, New(params()),
		"NOMAD_ALLOC_NAME=shop.app[2]",
		"MUSTER_SHORT_ALLOC_ID=01234567",
		"NOMAD_PORT_web_ui=80",
		"NOMAD_HOST_PORT_web_ui=20080",
		"NOMAD_ATTEMPT=4",
		"NOMAD_META_SITE=in dc1",
		"NOMAD_META_given=${NOMAD_DC}",
		"URL=http://192.0.2.1:20080/?key=${KEY}",
		"OTHER=http://192.0.2.1:20080/?key=${KEY}",
	)
}

func TestPathsDependOnTheDriversFilesystem(t *testing.T) {
	for filesystem, want := range map[driver.Filesystem]struct {
		taskDir string
		hasPath bool
	}{
		driver.HostFilesystem:    {"/data/allocs/0123456789ab/main/local", true},
		driver.OverlayFilesystem: {"/local", true},
		driver.ImageFilesystem:   {"/local", false},
	} {
		p := params()
		p.Filesystem = filesystem
		env := New(p)
		wantVariables(t, env, "NOMAD_TASK_DIR="+want.taskDir)
		if _, hasPath := env.Lookup("PATH"); hasPath != want.hasPath {
			t.Errorf("with filesystem %d, the task has a PATH: %t", filesystem, hasPath)
		}
	}
}

func TestResolveExpandsACopy(t *testing.T) {
	spec := &pb.Docker{
		Args:   []string{"${node.unique.name}", "${unknown}"},
		Labels: map[string]string{"${NOMAD_JOB_NAME}": "${NOMAD_DC}"},
		Mounts: []*pb.Mount{{Source: "${NOMAD_TASK_NAME}"}},
	}
	original := proto.CloneOf(spec)
	want := &pb.Docker{Args: []string{"a", "${unknown}"}, Labels: map[string]string{"shop": "dc1"}, Mounts: []*pb.Mount{{Source: "main"}}}
	if got := Resolve(New(params()), spec); !proto.Equal(got, want) || !proto.Equal(spec, original) {
		t.Errorf("got %v, and the spec is now %v", got, spec)
	}
}

func TestSecretsReachTheTaskAndAreRedacted(t *testing.T) {
	plain := New(params())
	env := plain.WithSecrets(map[string]string{"KEY": "open sesame", "LONG": `open sesame "twice"`, "N": "1"})
	wantVariables(t, env, "KEY=open sesame", "URL=http://192.0.2.1:20080/?key=open sesame")
	wantVariables(t, plain, "URL=http://192.0.2.1:20080/?key=${KEY}")

	for text, want := range map[string]string{
		"1 try with open sesame":          "1 try with ${KEY}",
		`it is open sesame "twice"`:       "it is ${LONG}",
		`it is "open sesame \"twice\""`:   `it is "${LONG}"`,
		`open sesame, open sesame "twi…`:  "${KEY}, ${LONG}…",
		"nothing secret was clipped off…": "nothing secret was clipped off…",
	} {
		if got := env.Redact(text); got != want {
			t.Errorf("%q became %q, want %q", text, got, want)
		}
	}
}

func TestValuesMayReferToEachOther(t *testing.T) {
	p := params()
	p.Job.Parameterized = &pb.Parameterized{MetaOptional: []string{"flags", "site", "given"}}
	p.Task.Meta["both"] = "${NOMAD_META_site}+${BIN}"
	p.Task.Env = map[string]string{
		"BIN": "/opt/bin", "PATH": "${BIN}:${PATH}", "${NOMAD_DC}_KEY": "${NOMAD_META_given}",
		"EMPTY": "[${NOMAD_META_flags}${meta.rack}${NOMAD_CPU_CORES}]", "TYPO": "${attr.nope}", "LOOP": "${LOOP}",
	}
	wantVariables(t, New(p),
		"PATH=/opt/bin:"+os.Getenv("PATH"),
		"NOMAD_META_both=in dc1+/opt/bin",
		"dc1_KEY=${NOMAD_DC}",
		"NOMAD_META_flags=",
		"EMPTY=[]",
		"TYPO=${attr.nope}",
		"LOOP=${LOOP}",
	)
}

func TestSizeIsKnownBeforeAnythingIsBuilt(t *testing.T) {
	p := params()
	env := New(p)
	list := env.List()
	if got, want := env.Size(&pb.Task{}), len(strings.Join(list, ""))+len(list)*(entryOverhead-len("=")); got != want {
		t.Errorf("the size is %d, want %d", got, want)
	}

	for _, seed := range []string{"x", ""} {
		p.Task.Env = map[string]string{"V0": seed}
		for i := range 200 {
			p.Task.Env[fmt.Sprint("V", i+1)] = fmt.Sprintf("${V%d}${V%[1]d}", i)
		}
		env = New(p)
		tooLarge := env.Size(&pb.Task{}) > MaxSize
		if expanded := env.Expand("${V200}"); tooLarge != (seed != "") || len(expanded) > len("${V200}") {
			t.Errorf("doubling %q is too large: %t, and gives %d bytes", seed, tooLarge, len(expanded))
		}
	}
}

func TestTheJobModelKnowsTheSameNames(t *testing.T) {
	p := params()
	p.Job.Type = pb.JobSpec_batch
	p.Job.Parameterized = &pb.Parameterized{MetaOptional: []string{"given"}}
	env := New(p)
	known := job.TaskVariables(p.Job, p.Group, p.Task)
	for name := range known {
		if _, ok := env.newResolver().value(name); !ok {
			t.Errorf("a job may use ${%s} with no warning, and the node does not resolve it", name)
		}
	}
	for _, name := range env.names() {
		if !known[name] {
			t.Errorf("a job is warned of ${%s}, which the node resolves", name)
		}
	}
}

// A template's envOrDefault tells what is unset from what is empty.
func TestANameThatDoesNotApplyIsEmptyButUnset(t *testing.T) {
	t.Setenv("TZ", "")
	os.Unsetenv("TZ")
	p := params()
	p.Job.Parameterized = &pb.Parameterized{MetaOptional: []string{"flags"}}
	p.Task.Env = map[string]string{"RACK": "${meta.rack}"}
	env := New(p)
	for name, wantSet := range map[string]bool{
		"TZ": false, "meta.rack": false, "NOMAD_META_flags": false, "NOMAD_MEMORY_MAX_LIMIT": false, "RACK": true,
	} {
		value, set := env.Lookup(name)
		if expanded := env.Expand("${" + name + "}"); value != "" || expanded != "" || set != wantSet {
			t.Errorf("%s is %q, expands to %q, and is set: %v", name, value, expanded, set)
		}
	}
}

func TestAScriptKeepsTheLoginVariablesThatItChanges(t *testing.T) {
	p := params()
	p.Task.User = "7654321" // It has no account, so its home is the task's directory.
	p.Filesystem = driver.OverlayFilesystem
	p.Task.Env = map[string]string{"LOGNAME": "declared"}
	env := New(p)

	for _, script := range []string{
		"HOME=/tmp/scratch; rm -rf ${HOME}/*",
		"export USER=a HOME=/b&&echo ${USER}${HOME}",
		"for USER in a b; do echo ${USER}; done",
		"for TZ in UTC Asia/Tokyo\ndo echo ${TZ}; done",
		"while read -r USER HOME; do ls ${HOME}; done",
		"set -e; . /etc/default/app; chown ${USER} x",
		"source app.env\necho ${LANG}",
		"su app -c 'rm -r ${HOME}/cache'",
		`ssh backup "ls \${HOME}"`,
	} {
		if got := env.Expand(script); got != script {
			t.Errorf("%q became %q", script, got)
		}
	}
	for text, want := range map[string]string{
		"echo '${HOME}'": "echo '/local'",
		"HOME=${HOME}/x": "HOME=/local/x",
		"cd ${HOME}; HOME=/x; echo ${HOME} ${USER}": "cd /local; HOME=/x; echo ${HOME} 7654321",
		"JAVA_HOME=/x ${HOME}/run":                  "JAVA_HOME=/x /local/run",
		"ssh -o 'a b' -i ${HOME}/key":               "ssh -o 'a b' -i /local/key",
		"cp -r . ${HOME}":                           "cp -r . /local",
		"LOGNAME=x; echo ${LOGNAME} ${NOMAD_DC}":    "LOGNAME=x; echo declared dc1",
	} {
		if got := env.Expand(text); got != want {
			t.Errorf("%q became %q, want %q", text, got, want)
		}
	}
}
