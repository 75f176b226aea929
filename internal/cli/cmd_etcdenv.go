package cli

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	"muster/internal/base/datadir"
)

func etcdEnvCommand() *command {
	return &command{
		name:    "etcd-env",
		summary: "Print the variables that point etcdctl at this node, read-only",
		example: `eval "$(muster etcd-env)" && etcdctl get --prefix /muster/`,
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     printEtcdEnv,
	}
}

func printEtcdEnv(in *invocation) error {
	dir, err := in.findLocalNode()
	if err != nil {
		return err
	}
	content, err := os.ReadFile(datadir.EtcdEndpointPath(dir))
	if err != nil {
		return err
	}
	endpoint := string(content)

	if in.Bool("json") {
		return json.NewEncoder(in.stdout).Encode(map[string]string{"endpoint": endpoint})
	}
	_, err = fmt.Fprintf(in.stdout, "export ETCDCTL_ENDPOINTS='%s'\n", quoteForBash(endpoint, '\''))
	return err
}
