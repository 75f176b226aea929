package cli

import (
	"os"

	"github.com/urfave/cli/v2"

	"muster/cluster"
)

func restoreCommand() *command {
	return &command{
		name:    "restore",
		args:    "FILE",
		summary: "Make this machine, with its agent stopped, the one member of the cluster in a backup",
		example: "muster cluster restore muster.backup --passphrase-file /root/passphrase && muster agent --listen 0.0.0.0:7460",
		flags: []cli.Flag{
			passphraseFlag(),
			dataDirFlag(),
			configFlag(),
			&cli.StringFlag{Name: "name", EnvVars: envVars("name"), Usage: "the node's `NAME`", DefaultText: "the host's"},
		},
		run: runRestore,
	}
}

func runRestore(in *invocation) error {
	file, err := os.Open(in.arg(0))
	if err != nil {
		return exitf(exitUsage, "%v", fileError("read", in.arg(0), err))
	}
	defer file.Close()
	passphrase, err := in.existingPassphrase()
	if err != nil {
		return err
	}
	if err := in.applyConfig(); err != nil {
		return err
	}

	result, err := cluster.Restore(in.ctx, in.dataDir(), in.String("name"), file, passphrase, in.textLogger())
	if err != nil {
		return err
	}
	in.printRestoreResult("restored", result)
	return nil
}

func recoverCommand() *command {
	return &command{
		name:    "recover",
		summary: "Make this member, with its agent stopped, the only one, when quorum is gone for good",
		example: "systemctl stop muster && muster cluster recover && systemctl start muster",
		flags:   []cli.Flag{dataDirFlag(), configFlag()},
		run:     runRecover,
	}
}

func runRecover(in *invocation) error {
	if err := in.applyConfig(); err != nil {
		return err
	}
	result, err := cluster.Recover(in.ctx, in.dataDir(), in.textLogger())
	if err != nil {
		return err
	}
	in.printRestoreResult("recovered", result)
	return nil
}

func (in *invocation) printRestoreResult(verb string, result cluster.RestoreResult) {
	in.printf("%s: %s as node %s, the cluster's one member", in.dataDir(), verb, result.Name)
	if result.SetAside != "" {
		in.notef("Its etcd data from before is in %s; delete that once all is well.", result.SetAside)
	}
	in.notef("Next, start its agent, before those of any other members. " +
		"Nodes that are still up find it by themselves, and `muster cluster status` says what is left to do.")
	if result.SetAside == "" {
		in.notef("If the keys were rotated after the backup, each node needs a new token in --join instead, " +
			"and then the cluster needs `muster cluster rotate-keys`.")
	}
}
