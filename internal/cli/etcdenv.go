package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/internal/base/datadir"
)

func etcdEnvCommand() *command {
	return &command{
		name: "etcd-env", summary: "Print the variables that point etcdctl at this node, read-only",
		example: `eval "$(muster etcd-env)" && etcdctl get --prefix /muster/`, flags: []cli.Flag{jsonFlag(), dataDirFlag()},
		run: func(in *invocation) error {
			dir, err := in.findNode()
			if err != nil {
				return err
			}
			endpoint, err := os.ReadFile(datadir.EtcdEndpoint(dir))
			if err != nil {
				return err
			}
			if in.Bool("json") {
				return json.NewEncoder(in.out).Encode(map[string]string{"endpoint": string(endpoint)})
			}
			_, err = fmt.Fprintf(in.out, "export ETCDCTL_ENDPOINTS='%s'\n", strings.ReplaceAll(string(endpoint), "'", `'\''`))
			return err
		},
	}
}
