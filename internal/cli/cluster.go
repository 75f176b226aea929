package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

var settingNames = []string{"keep_versions", "keep_runs", "preemption", "replace_member_after"}

func clusterCommand() *command {
	return group("cluster", "Look at the cluster, change its settings, back it up and bring it back", append([]*command{{
		name: "status", summary: "Show the members, and what is wrong", example: "muster cluster status", flags: []cli.Flag{jsonFlag(), dataDirFlag()},
		run: showing(func(in *invocation, c *client) (*pb.ClusterStatus, error) {
			return c.GetCluster(in.ctx, &pb.GetClusterRequest{})
		}, (*invocation).printCluster),
	}, {
		name: "ca", summary: "Print the certificate by which curl, Prometheus or a browser can trust the nodes",
		example: "muster cluster ca > muster-ca.pem", flags: []cli.Flag{jsonFlag(), dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			s, err := c.GetCluster(in.ctx, &pb.GetClusterRequest{})
			if err != nil {
				return err
			} else if in.Bool("json") {
				return json.NewEncoder(in.out).Encode(map[string]string{"ca": s.Ca})
			}
			in.print("%s", strings.TrimSpace(s.Ca))
			return nil
		}),
	}, {
		name: "set", words: "KEY=VALUE", summary: "Set " + textfmt.Either(settingNames),
		example: "muster cluster set keep_versions=50", flags: []cli.Flag{dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			key, value, _ := strings.Cut(strings.ToLower(in.arg(0)), "=")
			key, value = strings.ReplaceAll(strings.TrimSpace(key), "-", "_"), strings.TrimSpace(value)
			changed, err := setting(key, value)
			if err == nil {
				_, err = c.UpdateSettings(in.ctx, changed)
			}
			if err == nil {
				in.print("%s=%s", key, value)
			}
			return err
		}),
	}, backupCommand()}, revivalCommands()...)...)
}

func (in *invocation) printCluster(s *pb.ClusterStatus) {
	t, settings := newTable(), s.Settings
	t.field("Cluster", s.Id)
	t.field("Leader", s.Leader)
	t.field("Can lose", textfmt.Count(s.FailureTolerance, "voter"))
	t.field("Other nodes", when(s.Standbys+s.Workers > 0, textfmt.Count(s.Standbys, "standby")+", "+textfmt.Count(s.Workers, "worker")))
	t.field("Restored", when(s.RestoredAt != nil, clock(s.RestoredAt)))
	t.field("Settings", fmt.Sprintf("keep_versions=%d keep_runs=%d preemption=%s replace_member_after=%s", settings.KeepVersions, settings.KeepRuns,
		cmp.Or(when(settings.GetPreemption(), "on"), "off"), textfmt.Duration(settings.ReplaceMemberAfter.AsDuration())))
	t.write(in.out)

	members := newTable("MEMBER", "ROLE", "ETCD", "LAG", "DATABASE", "CERTIFICATE UNTIL", "PEER")
	for _, m := range s.Members {
		members.add(m.Name, m.Role.String()+when(m.Name == s.Leader, ", leader"), cmp.Or(when(m.Alive, "up"), "down"), when(m.Alive, number(m.Lag)),
			when(m.QuotaMib > 0, fmt.Sprintf("%.1f MiB, %.1f in use of %.0f", m.SizeMib, m.InUseMib, m.QuotaMib)),
			when(m.CertificateExpires != nil, clock(m.CertificateExpires)), m.PeerUrl)
	}
	members.section(in.out)
	for _, w := range s.Warnings {
		in.print("\nWarning: %s\n  Cure: %s", w.Problem, w.Cure)
	}
}

func setting(key, value string) (_ *pb.Settings, err error) {
	var s pb.Settings
	count := map[string]*uint32{"keep_versions": &s.KeepVersions, "keep_runs": &s.KeepRuns}[key]
	switch {
	case count != nil:
		if *count, err = wholeNumber(key, value, 1); err != nil {
			return nil, err
		}
	case key == "preemption":
		on, known := map[string]bool{"on": true, "true": true, "off": false, "false": false}[value]
		if s.Preemption = &on; !known {
			return nil, exitf(exitUsage, "preemption is on or off, not %q", value)
		}
	case key == "replace_member_after":
		d, err := time.ParseDuration(value)
		if s.ReplaceMemberAfter = durationpb.New(d); err != nil {
			return nil, exitf(exitUsage, "%s must be %s, not %q", key, aDuration, value)
		}
	default:
		return nil, oneOf("the setting", key, settingNames)
	}
	return &s, nil
}
