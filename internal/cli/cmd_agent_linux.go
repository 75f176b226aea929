package cli

import (
	"cmp"
	"errors"
	"log/slog"
	"runtime/debug"

	"github.com/urfave/cli/v2"

	"muster/cluster"
	"muster/internal/base/logwriter"
	"muster/internal/job/hcl"
	"muster/nodeagent"
)

const defaultDatacenter = "dc1"

// nodeProcessCommands returns the commands that run a node, or a process that a node starts.
func nodeProcessCommands() []*command {
	return append(helperCommands(), devCommand(), agentCommand(), shutdownCommand(), keeperCommand(), sandboxCommand(), evaluateCommand())
}

func agentCommand() *command {
	return &command{
		name:    "agent",
		summary: "Run a node: found a cluster, join one, or resume",
		example: "muster agent --listen 0.0.0.0:7460 --allow raw_exec\n" +
			"muster agent --listen 0.0.0.0:7460 --allow raw_exec --join TOKEN",
		flags: agentFlags(),
		run:   runAgent,
	}
}

// agentFlags returns the agent's flags. Each is also an environment variable,
// and a setting of the config file. They are parsed in nodeConfig, so that a
// value is checked in the same way wherever it comes from.
func agentFlags() []cli.Flag {
	text := func(name, value, usage string) cli.Flag {
		return &cli.StringFlag{Name: name, Value: value, Usage: usage, EnvVars: envVars(name)}
	}
	list := func(name, usage string) cli.Flag {
		return &cli.StringSliceFlag{Name: name, Usage: usage, EnvVars: envVars(name)}
	}
	toggle := func(name, usage string) cli.Flag {
		return &cli.BoolFlag{Name: name, Usage: usage, EnvVars: envVars(name), DisableDefaultText: true}
	}
	return []cli.Flag{
		dataDirFlag(),
		text("name", "", "the node's `NAME` (default: the host's)"),
		text("listen", "127.0.0.1:"+defaultPort, "listen on `HOST:PORT`, and on the next port"),
		text("advertise", "",
			"the `HOST` at which other nodes reach this one (default: the one in --listen, or the default route's)"),
		text("http", "", "serve the console, the JSON API and metrics at `HOST:PORT`: plain on loopback, else with TLS"),
		text("http-cert", "", "serve --http with the certificate in this PEM `FILE` (default: one from the cluster's CA)"),
		text("http-key", "", "the PEM `FILE` with the key of --http-cert"),
		text("dns", "", "answer for NAME.service.muster and NAME.service.consul at `HOST:PORT`, and for this node's containers"),
		text("ingress-http", "", "serve the routes of services' ingress blocks over HTTP at `HOST:PORT`, such as :80"),
		text("ingress-https", "", "serve those routes over HTTPS at `HOST:PORT`, such as :443"),
		list("ingress-trust", "pass on the forwarding headers of proxies in this `CIDR`, which stand in front of the ingress"),
		text("ingress-log", "", "write a line of JSON for each of the ingress's requests to this `FILE`"),
		text("join", "", "join a cluster with this `TOKEN`; ignored once the node has joined"),
		toggle("must-join", "with an empty data directory, found a cluster only if --found says so"),
		toggle("found", "with an empty data directory, found a cluster even under --must-join"),
		text("datacenter", defaultDatacenter, "the node's `DATACENTER`"),
		text("class", "", "the node's `CLASS`, which jobs see as ${node.class}"),
		list("label", "a `KEY=VALUE` that jobs see as ${meta.KEY}"),
		text("cpu", "", "the `MHZ` that may be scheduled (default: all)"),
		text("memory", "", "the `MIB` that may be scheduled (default: all but what is kept back for the host)"),
		list("allow", "consent to `WHAT` jobs may ask for: raw_exec even as root, privileged or host-paths"),
		list("disable-driver", "do not offer the driver with this `NAME`"),
		list("host-volume", "offer a directory or a file to jobs, as `NAME=PATH` or NAME=PATH:ro"),
		list("host-network", "offer this node's address in a network to jobs' ports, as `NAME=CIDR`"),
		text("node-timeout", nodeagent.DefaultTimeout.String(),
			"the `DURATION` of silence after which this node counts as disconnected"),
		text("quota", "8GiB", "the `SIZE` past which the cluster's database refuses to grow"),
		text("cert-lifetime", "2160h", "the `DURATION` of the certificates that this node issues, which renew themselves half way"),
		text("log-level", "info", "log from this `LEVEL` up: debug, info, warn or error"),
		text("log-format", "text", "the log's `FORMAT`: text or json"),
		configFlag(),
	}
}

func runAgent(in *invocation) error {
	// After a panic or a fatal error, Go would exit with the code of a bad config. This has it die of SIGABRT.
	debug.SetTraceback("crash")

	if err := in.applyConfig(); err != nil {
		return err
	}
	config, err := in.nodeConfig()
	if err != nil {
		return in.withConfigPosition(err)
	}
	defer logwriter.Flush(config.Log)
	for _, warning := range config.Info.Warnings {
		config.Log.Warn(warning)
	}
	if err := checkDataDirMounted(config.DataDir); err != nil {
		return err
	}

	err = in.runNode(config)
	if errors.Is(err, cluster.ErrNoCluster) {
		return exitf(exitUsage, "%v; in %s set join to a token from `muster token create`, or on the first host set found = true",
			err, cmp.Or(in.String("config"), "the flags"))
	}
	return err
}

func keeperCommand() *command {
	return &command{
		name:    "keeper",
		summary: "Be the parent of a node's tasks; the agent starts this",
		hidden:  true,
		flags: []cli.Flag{
			&cli.StringFlag{Name: "data-dir", Required: true},
			boolFlag("ephemeral", "end the tasks when the agent goes"),
		},
		run: func(in *invocation) error {
			return nodeagent.RunKeeper(in.String("data-dir"), in.Bool("ephemeral"), in.textLogger())
		},
	}
}

func sandboxCommand() *command {
	return &command{
		name:    "sandbox",
		summary: "Fence a task in, and become it; the keeper starts this",
		hidden:  true,
		flags:   []cli.Flag{boolFlag("join", "enter a sandbox that is there")},
		run: func(in *invocation) error {
			nodeagent.RunSandbox(in.Bool("join"))
			return nil
		},
	}
}

func helperCommands() []*command {
	var commands []*command
	for name, run := range nodeagent.Helpers {
		commands = append(commands, &command{
			name:    name,
			summary: "Serve a node's tasks, also while its agent is down; the agent starts this",
			hidden:  true,
			args:    "DIR [ARGUMENT]",
			run:     func(in *invocation) error { return run(in.Args().Slice()) },
		})
	}
	return commands
}

func evaluateCommand() *command {
	return &command{
		name:    hcl.SubprocessCommand,
		summary: "Evaluate a job file within limits; the leader starts this",
		hidden:  true,
		run:     func(in *invocation) error { return hcl.RunSubprocess(in.stdin, in.stdout) },
	}
}

// textLogger returns a logger to standard error, for a command that has no flags for its log.
func (in *invocation) textLogger() *slog.Logger { return slog.New(slog.NewTextHandler(in.stderr, nil)) }
