package control

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/auth/caller"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// settingsThatStayInside lists, by message, the fields of a spec that reach neither the host nor another
// namespace, whatever their values. A field that holds a message stands only for itself, and not for that one's fields.
var settingsThatStayInside = map[string]string{
	"JobSpec":       "name type datacenters groups periodic parameterized after notify",
	"Periodic":      "crons time_zone disabled overlap late_limit catch_up jitter starts_at expires_at",
	"Parameterized": "payload meta_required meta_optional",
	"After":         "jobs on",
	"Notify":        "url on format",
	"Group": "name count reschedule update ports services shutdown_delay tasks constraints affinities spreads migrate " +
		"disconnect max_run_duration network ephemeral_disk",
	"Network":       "bridge hostname dns peers no_outbound",
	"Connect":       "local_service_port upstreams",
	"Upstream":      "destination_name destination_namespace datacenter local_bind_port local_bind_address",
	"Dns":           "servers searches options",
	"Volume":        "name read_only",
	"VolumeMount":   "volume destination read_only",
	"EphemeralDisk": "size sticky",
	"Constraint":    "attribute operator value job_wide",
	"Affinity":      "when weight",
	"Spread":        "attribute weight targets",
	"Migrate":       "max_parallel health_check min_healthy_time healthy_deadline",
	"Disconnect":    "lost_after replace stop_on_client_after reconcile",
	"Task": "name exec docker env meta resources restart kill_signal kill_timeout shutdown_delay logs payload_file " +
		"lifecycle leader artifacts templates volume_mounts",
	"Lifecycle": "hook sidecar",
	"Artifact":  "source git subdirectory destination mode checksum archive filename headers insecure chown ref depth sshkey",
	"Template": "data source destination env left_delimiter right_delimiter perms uid gid change_mode change_signal " +
		"change_script splay error_on_missing_key once wait_min wait_max",
	"ChangeScript": "command args timeout fail_on_error",
	"RawExec":      "command args work_dir or_exec",
	"Exec":         "command args work_dir cap_drop",
	"Docker": "image force_pull image_pull_timeout auth auth_soft_fail entrypoint command args work_dir init interactive tty " +
		"labels logging disable_healthchecks ports network_aliases hostname dns extra_hosts mounts readonly_rootfs storage_opt " +
		"cap_drop group_add sysctl ulimits shm_size cpu_hard_limit cpu_cfs_period",
	"RegistryAuth": "username password server_address",
	"Logging":      "config",
	"Mount":        "target readonly create selinux_label no_copy labels size mode",
	"Device":       "host_path container_path cgroup_permissions",
	"Ulimit":       "soft hard",
	"Resources":    "cpu memory memory_max cores",
	"Restart":      "attempts interval delay mode",
	"Reschedule":   "attempts interval delay delay_function max_delay unlimited",
	"Update": "max_parallel health_check min_healthy_time healthy_deadline progress_deadline canary auto_promote " +
		"auto_revert stagger",
	"Logs":    "max_files max_file_size disabled",
	"Port":    "name to host_network task label cluster",
	"Service": "name task port tags checks meta canary_tags canary_meta address address_mode weight open_to connect",
	"Ingress": "hosts path tls canary_percent drain_timeout",
	"Check": "name type port interval timeout success_before_passing failures_before_critical check_restart task path method " +
		"headers body grpc_service tls tls_skip_verify tls_server_name command args on_update address_mode initially_passing address",
	"Header":       "name values",
	"CheckRestart": "limit grace ignore_warnings",
}

// confinedJob is a job file with one task. The fields are added to the blocks that they name.
type confinedJob struct{ driver, job, group, task, config string }

func (j confinedJob) source() *pb.Source {
	required := `command = "true"`
	if j.driver == "docker" {
		required = `image = "busybox"`
	}
	text := fmt.Sprintf("job \"j\" {\n%s\ngroup \"g\" {\n%s\ntask \"t\" {\ndriver = %q\n%s\nconfig {\n%s\n%s\n}\n}\n}\n}\n",
		j.job, j.group, j.driver, j.task, required, j.config)
	return &pb.Source{Filename: "j.hcl", Text: strings.NewReplacer("{ ", "{\n", " }", "\n}", "; ", "\n").Replace(text)}
}

func container(config string) confinedJob { return confinedJob{driver: "docker", config: config} }

const hostVolume = `volume "v" { source = "db" }`

// settingsThatReach has each setting that can reach the host or another namespace, with what allows it.
var settingsThatReach = []struct {
	field  string
	job    confinedJob
	allows string // empty if nothing does
}{
	{"JobSpec.namespace", confinedJob{driver: "exec", job: `namespace = "other"`}, ""},
	{"JobSpec.priority", confinedJob{driver: "exec", job: `priority = 51`}, "max_priority=51"},
	{"Group.volumes", confinedJob{driver: "exec", group: hostVolume}, "volumes=db"},
	{"Volume.source", confinedJob{driver: "docker", group: hostVolume}, "volumes=db"},
	{
		"VolumeMount.propagation_mode",
		confinedJob{
			driver: "docker", group: hostVolume,
			task: `volume_mount { volume = "v"; destination = "/v"; propagation_mode = "bidirectional" }`,
		},
		"allow=privileged volumes=db",
	},
	{"Service.ingress", confinedJob{driver: "exec", group: `service { port = 22; ingress { hosts = ["a.example"] } }`}, "allow=host-network"},
	{"Task.raw_exec", confinedJob{driver: "raw_exec"}, "allow=raw_exec"},
	{"Task.user", confinedJob{driver: "exec", task: `user = "postgres"`}, "allow=host-users"},
	{"Task.user", confinedJob{driver: "exec", task: `user = "4242"`}, "allow=host-users"},
	{"Task.user", confinedJob{driver: "exec", task: `user = "nobody:disk"`}, "allow=host-users"},
	{"Task.user", confinedJob{driver: "exec", task: `user = "root"`}, "allow=privileged,host-users"},
	{"Exec.host_pid", confinedJob{driver: "exec", config: `pid_mode = "host"`}, "allow=privileged"},
	{"Exec.host_ipc", confinedJob{driver: "exec", config: `ipc_mode = "host"`}, "allow=privileged"},
	{"Exec.cap_add", confinedJob{driver: "exec", config: `cap_add = ["chown"]`}, "allow=privileged"},
	{"Exec.cap_add", confinedJob{driver: "exec", config: `cap_add = ["net_bind_service"]`}, "allow=host-network"},
	{"Port.static", confinedJob{driver: "docker", group: `network { port "p" { static = 443 } }`}, "allow=host-network"},
	{"Docker.cpuset_cpus", container(`cpuset_cpus = "0"`), "allow=privileged"},
	{"Docker.load", container(`load = "image.tar"`), "allow=privileged"},
	{"Docker.runtime", container(`runtime = "nvidia"`), "allow=privileged"},
	{"Docker.network_mode", container(`network_mode = "host"`), "allow=host-network"},
	{"Docker.network_mode", container(`network_mode = "backend"`), "allow=host-network"},
	{"Docker.network_mode", container(`network_mode = "container:db"`), "allow=privileged,host-network"},
	{"Docker.network_mode", container(`network_mode = "${meta.mode}"`), "allow=privileged,host-network"},
	{"Docker.ipv4_address", container(`ipv4_address = "172.17.0.9"`), "allow=host-network"},
	{"Docker.ipv6_address", container(`ipv6_address = "fd00::9"`), "allow=host-network"},
	{"Docker.mac_address", container(`mac_address = "02:42:ac:11:00:09"`), "allow=host-network"},
	{"Docker.devices", container(`devices = [{ host_path = "/dev/sda" }]`), "allow=privileged"},
	{"Docker.privileged", container(`privileged = true`), "allow=privileged"},
	{"Docker.cap_add", container(`cap_add = ["sys_admin"]`), "allow=privileged"},
	{"Docker.security_opt", container(`security_opt = ["seccomp=unconfined"]`), "allow=privileged"},
	{"Docker.pid_mode", container(`pid_mode = "host"`), "allow=privileged"},
	{"Docker.ipc_mode", container(`ipc_mode = "host"`), "allow=privileged"},
	{"Docker.uts_mode", container(`uts_mode = "host"`), "allow=privileged"},
	{"Docker.userns_mode", container(`userns_mode = "host"`), "allow=privileged"},
	{"Docker.pids_limit", container(`pids_limit = 1000000`), "allow=privileged"},
	{"Docker.oom_score_adj", container(`oom_score_adj = 1`), "allow=privileged"},
	{"Logging.type", container(`logging { type = "syslog" }`), "allow=privileged"},
	{"Ulimit.name", container(`ulimit { rtprio = "99" }`), "allow=privileged"},
	{"Mount.type", container(`volumes = ["/etc:/host"]`), "allow=host-paths"},
	{"Mount.source", container(`mount { type = "volume"; source = "pgdata"; target = "/v" }`), "volumes=pgdata"},
	{"Mount.source", container(`mount { type = "volume"; source = "pg-${NOMAD_ALLOC_INDEX}"; target = "/v" }`), "volumes='pg-*'"},
	{"Mount.propagation", container(`volumes = ["local/v:/v:rshared"]`), "allow=privileged"},
	{
		"Mount.driver",
		container(`mount { type = "volume"; target = "/v"; volume_options { driver_config { name = "nfs" } } }`),
		"allow=host-paths",
	},
	{
		"Mount.driver_options",
		container(`mount { type = "volume"; target = "/v"; volume_options { driver_config { options { device = "/etc" } } } }`),
		"allow=host-paths",
	},
}

func TestEachSettingOfAJobIsClassedAsReachingTheHostOrNot(t *testing.T) {
	classes := map[string]int{}
	for message, fields := range settingsThatStayInside {
		for _, field := range strings.Fields(fields) {
			classes[message+"."+field]++
		}
	}
	var reaching []string
	for _, row := range settingsThatReach {
		reaching = append(reaching, row.field)
	}
	for _, field := range slices.Compact(reaching) {
		classes[field]++
	}

	visited := map[protoreflect.FullName]bool{}
	var visit func(protoreflect.MessageDescriptor)
	visit = func(message protoreflect.MessageDescriptor) {
		if message == nil || message.IsMapEntry() || message.ParentFile().Package() != "muster.v1" || visited[message.FullName()] {
			return
		}
		visited[message.FullName()] = true
		for i := range message.Fields().Len() {
			field := message.Fields().Get(i)
			name := fmt.Sprintf("%s.%s", message.Name(), field.Name())
			if classes[name] != 1 {
				t.Errorf("%s must be in one of settingsThatStayInside and settingsThatReach; if it reaches, see pb.Group.Reach", name)
			}
			delete(classes, name)
			visit(field.Message())
		}
	}
	visit((*pb.JobSpec)(nil).ProtoReflect().Descriptor())
	for name := range classes {
		t.Errorf("a spec has no field %s", name)
	}
}

func asTokenOf(ctx context.Context, namespace string) context.Context {
	return caller.With(ctx, caller.Caller{User: "token:team", Namespace: namespace})
}

func wantDenied(t *testing.T, err error, parts ...string) {
	t.Helper()
	if status.Code(err) != codes.PermissionDenied {
		t.Fatalf("got %v, want a denial", err)
	}
	expect.Contains(t, err.Error(), parts...)
}

// allow does what `muster namespace set` does with those arguments.
func (l *testLeader) allow(t *testing.T, namespace, arguments string) {
	t.Helper()
	settings := &pb.NamespaceRecord{}
	for _, match := range regexp.MustCompile(`(\w+)='?([^' ]+)`).FindAllStringSubmatch(arguments, -1) {
		switch key, value := match[1], match[2]; key {
		case "allow":
			settings.Allow = strings.Split(value, ",")
		case "volumes":
			settings.Volumes = strings.Split(value, ",")
		case "max_priority":
			priority, _ := strconv.Atoi(value)
			settings.MaxPriority = uint32(priority)
		}
	}
	_, err := l.UpdateNamespace(l.ctx, &pb.UpdateNamespaceRequest{Name: namespace, Settings: settings})
	expect.NoError(t, err)
}

func TestATokenUsesASettingThatReachesOnlyOnceTheCommandInItsRefusalHasBeenRun(t *testing.T) {
	l := startLeader(t)
	for i, row := range settingsThatReach {
		t.Run(row.field, func(t *testing.T) {
			namespace := fmt.Sprint("team-", i)
			ctx := asTokenOf(l.ctx, namespace)
			_, planErr := l.PlanJob(ctx, &pb.PlanJobRequest{Source: row.job.source()})
			_, err := l.SubmitJob(ctx, &pb.SubmitJobRequest{Source: row.job.source()})
			wantDenied(t, planErr)
			if row.allows == "" {
				wantDenied(t, err, "reaches only the namespace")
				return
			}
			wantDenied(t, err, "`muster namespace set "+namespace+" "+row.allows+"`")

			l.allow(t, namespace, row.allows)
			_, err = l.SubmitJob(ctx, &pb.SubmitJobRequest{Source: row.job.source()})
			expect.NoError(t, err)
		})
	}
}

func TestATokenGetsNoWorkFromAJobThatItCouldNotSubmit(t *testing.T) {
	l := startLeader(t)
	admin, token := caller.With(l.ctx, caller.Caller{User: "admin"}), asTokenOf(l.ctx, "shop")
	ref := &pb.JobRef{Namespace: "shop", Name: "j"}
	submit := func(ctx context.Context, j confinedJob) error {
		j.job += "\nnamespace = \"shop\""
		_, err := l.SubmitJob(ctx, &pb.SubmitJobRequest{Source: j.source()})
		return err
	}
	errOf := func(_ any, err error) error { return err }
	const cure = "allow=raw_exec"

	const template = `template { destination = "local/x"; data = "x" }`
	expect.NoError(t, submit(admin, confinedJob{driver: "raw_exec", task: template}))
	variable := func(path string) *pb.PutVariableRequest {
		return &pb.PutVariableRequest{Variable: &pb.VariableRef{Path: path}, Items: map[string]string{"a": "b"}}
	}
	wantDenied(t, errOf(l.ScaleJob(token, &pb.ScaleJobRequest{Job: ref, Count: new(uint32(2))})), cure)
	wantDenied(t, errOf(l.RestartJob(token, &pb.JobRequest{Job: ref})), cure)
	wantDenied(t, errOf(l.TagVersion(token, &pb.TagVersionRequest{Job: ref, Version: "0", Stable: true})), cure)
	wantDenied(t, errOf(l.PutVariable(token, variable("nomad/jobs/j"))), "can read this variable", cure)
	expect.NoError(t, errOf(l.PutVariable(token, variable("nomad/jobs/other"))))
	expect.NoError(t, errOf(l.TagVersion(admin, &pb.TagVersionRequest{Job: ref, Version: "0", Stable: true})))
	expect.NoError(t, errOf(l.StopJob(token, &pb.StopJobRequest{Job: ref})))
	wantDenied(t, errOf(l.StartJob(token, &pb.JobRequest{Job: ref})), cure)

	t.Log("the token may replace the job, and then neither reverts nor rolls back to what it was")
	expect.NoError(t, submit(token, confinedJob{driver: "exec"}))
	wantDenied(t, errOf(l.RevertJob(token, &pb.RevertJobRequest{Job: ref, Version: "0"})), cure)
	history, err := l.GetHistory(token, &pb.GetHistoryRequest{Job: ref})
	expect.NoError(t, err)
	if len(history.Versions) != 2 || history.Versions[1].Stable {
		t.Errorf("the history is %v", history)
	}

	expect.NoError(t, errOf(l.StopJob(token, &pb.StopJobRequest{Job: ref, Purge: true})))
	expect.NoError(t, submit(admin, confinedJob{driver: "raw_exec", job: `type = "batch"; periodic { cron = "@yearly" }`}))
	wantDenied(t, errOf(l.TriggerJob(token, &pb.TriggerJobRequest{Job: ref})), cure)
	expect.NoError(t, errOf(l.PauseJob(token, &pb.JobRequest{Job: ref})))
	wantDenied(t, errOf(l.ResumeJob(token, &pb.JobRequest{Job: ref})), cure)
	l.allow(t, "shop", cure)
	expect.NoError(t, errOf(l.TriggerJob(token, &pb.TriggerJobRequest{Job: ref})))
}

func TestATokenGetsNoCodeIntoAnAllocThatSeesTheHostsFiles(t *testing.T) {
	l := startLeader(t)
	admin, token := caller.With(l.ctx, caller.Caller{User: "admin"}), asTokenOf(l.ctx, "shop")
	key := store.JobKey{Namespace: "shop", Name: "j"}
	j := confinedJob{driver: "exec", job: `namespace = "shop"`, task: `template { destination = "local/x"; data = "x" }`}
	submit := func(ctx context.Context) error {
		_, err := l.SubmitJob(ctx, &pb.SubmitJobRequest{Source: j.source()})
		return err
	}
	put := func() error {
		_, err := l.PutVariable(token, &pb.PutVariableRequest{Variable: &pb.VariableRef{Path: "nomad/jobs/j"}, Items: map[string]string{"a": "b"}})
		return err
	}

	expect.NoError(t, submit(admin))
	wantDenied(t, put(), "sight of the host's files", "muster restart j")
	expect.NoError(t, l.Store.ChangeJob(func(state *store.State) (*store.Change, error) {
		c := state.Change(key, time.Now(), "")
		c.Place = []store.Placement{{Alloc: "a1", Placed: &pb.Placed{JobId: state.Job(key).Record.Id, Group: "g", Node: "a"}}}
		return c, nil
	}))

	j.group = "count = 2"
	expect.NoError(t, submit(token))
	wantDenied(t, put(), "sight of the host's files")
	j.task += `; service { name = "s"; check { type = "script"; command = "cat"; interval = "1s"; timeout = "1s" } }`
	wantDenied(t, submit(token), "would run the new script check", "allow=host-paths")
}
