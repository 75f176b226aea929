package hcl

// unsupported names what Nomad's job specification has and Muster does not, with
// what to do without it. A key is NAME, BLOCK.NAME or BLOCK.NAME=VALUE.
var unsupported = map[string]string{
	"task.driver=podman":            "; use docker, whose config is much the same",
	"task.driver=containerd-driver": "; use docker, whose config is much the same",
	"task.driver=lxc":               "; use docker or exec",
	"task.driver=exec2":             "; use exec",
	"task.driver=qemu":              "; start qemu with raw_exec",
	"task.driver=java":              `; start java with exec, as command = "java", or use docker`,

	"network.mode=none":          `; give each container network_mode = "none"`,
	"update.health_check=manual": `; use canary without auto_promote, and promote by hand`,

	"vault":           useVariables,
	"vault_token":     useVariables,
	"secret":          useVariables,
	"identity":        "; a task's templates read its job's variables with no token, so keep other credentials there with `muster var`",
	"consul_token":    "; remove it, as Muster registers services itself",
	"csi_plugin":      useHostVolume,
	"volume.type=csi": useHostVolume,

	"connect.gateway":                  `; to let clients in, give a service an ingress block or a port publish = "cluster", and tasks reach what is outside as they are`,
	"proxy.transparent_proxy":          "; remove it, and connect to NAME:PORT in place of NAME.virtual.consul",
	"upstreams.destination_peer":       "; the private network reaches only this cluster's services",
	"upstreams.destination_partition":  "; use destination_namespace",
	"upstreams.local_bind_socket_path": "; use local_bind_port",
	"upstreams.local_bind_socket_mode": "; use local_bind_port",

	"multiregion":                   "; submit the job to each cluster",
	"scaling":                       "; change the count with `muster scale`",
	"action":                        "; run the command with `muster exec`",
	"task.schedule":                 "; use a batch job with periodic and max_run_duration",
	"network.cni":                   `; use mode = "bridge", or network_mode in a container's config`,
	"resources.device":              "; choose the node with a constraint, and give a container the device with devices or runtime",
	"resources.numa":                "; use cores",
	"resources.secrets":             "; remove it",
	"port.ignore_collision":         "; give each alloc a port of its own",
	"volume_mount.selinux_label":    "; use volumes in a container's config, with :z",
	"service.tagged_addresses":      "; put them in meta",
	"config.advertise_ipv6_address": "; set address in the service",

	"config.oom_score_adj":      "",
	"config.denied_envvars":     "",
	"config.cgroup_v1_override": "",
	"config.cgroup_v2_override": "",
}

const (
	useVariables  = "; keep the secret with `muster var`, and read it with nomadVar in a template"
	useHostVolume = `; mount the storage on the node, offer it with --host-volume, and use a volume of type "host"`
)

// properPlaces says where the settings that are most often misplaced belong.
var properPlaces = map[string]string{
	"periodic":         "the job",
	"parameterized":    "the job",
	"priority":         "the job",
	"migrate":          "the job or a group",
	"spread":           "the job or a group",
	"disconnect":       "a group",
	"max_run_duration": "a group",
	"count":            "a group",
	"network":          "a group",
	"port":             "a group's network block",
	"update":           "the job or a group",
	"reschedule":       "the job or a group",
	"restart":          "a group or a task",
	"datacenters":      "the job",
	"group":            "the job",
	"task":             "a group",
	"driver":           "a task",
	"env":              "a task",
	"resources":        "a task",
	"service":          "a group or a task",
	"check":            "a service",
	"ingress":          "a service",
	"command":          "a task's config block",
	"args":             "a task's config block",
	"cpu":              "a task's resources block",
	"memory":           "a task's resources block",
	"template":         "a task",
	"artifact":         "a task",
	"lifecycle":        "a task",
	"user":             "a task",
	"volume_mount":     "a task",
	"volume":           "a group",
	"ephemeral_disk":   "a group",
	"image":            "the config block of a docker task",
	"variable":         "the top of the file, outside the job",
	"locals":           "the top of the file, outside the job",
}
