package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func clusterCommand() *command {
	return commandGroup("cluster", "Look at the cluster, change its settings, back it up and bring it back",
		clusterStatusCommand(), clusterCACommand(), clusterSetCommand(), rotateKeysCommand(),
		backupCommand(), restoreCommand(), recoverCommand())
}

func clusterStatusCommand() *command {
	return &command{
		name:    "status",
		summary: "Show the members, and what is wrong",
		example: "muster cluster status",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(getCluster, (*invocation).printCluster),
	}
}

func getCluster(in *invocation, c *client) (*pb.ClusterStatus, error) {
	return c.GetCluster(in.ctx, &pb.GetClusterRequest{})
}

func (in *invocation) printCluster(s *pb.ClusterStatus) {
	t := newTable()
	t.addField("Cluster", s.Id)
	t.addField("Leader", s.Leader)
	t.addField("Can lose", textfmt.Count(s.FailureTolerance, "voter"))
	if s.Standbys+s.Workers > 0 {
		t.addField("Other nodes", textfmt.Count(s.Standbys, "standby")+", "+textfmt.Count(s.Workers, "worker"))
	}
	if s.RestoredAt != nil {
		t.addField("Restored", formatTime(s.RestoredAt))
	}
	if s.Keys != nil {
		t.addField("Keys", formatKeys(s.Keys))
	}
	t.addField("Settings", formatClusterSettings(s.Settings))
	t.write(in.stdout)

	members := newTable("MEMBER", "ROLE", "ETCD", "LAG", "DATABASE", "CERTIFICATE UNTIL", "PEER")
	for _, m := range s.Members {
		members.addRow(
			m.Name,
			m.Role.String()+textIf(m.Name == s.Leader, ", leader"),
			textIfElse(m.Alive, "up", "down"),
			textIf(m.Alive, formatUint(m.Lag)),
			textIf(m.QuotaMib > 0, fmt.Sprintf("%.1f MiB, %.1f in use of %.0f", m.SizeMib, m.InUseMib, m.QuotaMib)),
			textIf(m.CertificateExpires != nil, formatTime(m.CertificateExpires)),
			m.PeerUrl,
		)
	}
	members.writeSection(in.stdout)
	in.printOutdatedTokens(s.Keys)

	for _, w := range s.Warnings {
		in.printf("\nWarning: %s\n  Cure: %s", w.Problem, w.Cure)
	}
}

func formatClusterSettings(s *pb.Settings) string {
	text := fmt.Sprintf("keep_versions=%d keep_runs=%d preemption=%s replace_member_after=%s log_retention=%s",
		s.KeepVersions, s.KeepRuns, textIfElse(s.GetPreemption(), "on", "off"),
		textfmt.Duration(s.ReplaceMemberAfter.AsDuration()), textfmt.Duration(s.LogRetention.AsDuration()))
	if cmp.Or(s.NetworkRange, pb.DefaultNetworkRange) != pb.DefaultNetworkRange {
		text += " network_range=" + s.NetworkRange
	}
	if s.GetAcmeDirectory() != "" {
		text += " acme_directory=" + s.GetAcmeDirectory()
	}
	if s.GetAcmeEmail() != "" {
		text += " acme_email=" + s.GetAcmeEmail()
	}
	if s.GetNotifyUrl() != "" {
		text += fmt.Sprintf(" notify_url=%s notify_on=%s notify_format=%s", s.GetNotifyUrl(), s.NotifyOn, s.NotifyFormat)
	}
	return text
}

func clusterCACommand() *command {
	return &command{
		name:    "ca",
		summary: "Print the certificate by which curl, Prometheus or a browser can trust the nodes",
		example: "muster cluster ca > muster-ca.pem",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withClient(printClusterCA),
	}
}

func printClusterCA(in *invocation, c *client) error {
	s, err := getCluster(in, c)
	if err != nil {
		return err
	}
	if in.Bool("json") {
		return json.NewEncoder(in.stdout).Encode(map[string]string{"ca": s.Ca})
	}
	in.printf("%s", strings.TrimSpace(s.Ca))
	return nil
}

var clusterSettingNames = []string{
	"keep_versions", "keep_runs", "preemption", "replace_member_after", "log_retention", "network_range",
	"notify_url", "notify_on", "notify_format", "acme_directory", "acme_email",
}

func clusterSetCommand() *command {
	return &command{
		name:    "set",
		args:    "KEY=VALUE...",
		summary: "Set " + textfmt.JoinOr(clusterSettingNames),
		example: "muster cluster set keep_versions=50",
		flags:   []cli.Flag{dataDirFlag()},
		run:     withClient(setClusterSetting),
	}
}

func setClusterSetting(in *invocation, c *client) error {
	settings := &pb.Settings{}
	var keys, lines []string
	for _, arg := range in.Args().Slice() {
		key, value, hasValue := cutSetting(arg)
		if key != "notify_url" {
			value = strings.ToLower(value)
		} else if !hasValue {
			return exitf(exitUsage, "give notify_url=URL, or notify_url= to turn it off")
		}
		one, err := parseClusterSetting(key, value)
		if err != nil {
			return err
		}
		if slices.Contains(keys, key) {
			return exitf(exitUsage, "%s is given twice", key)
		}
		proto.Merge(settings, one)
		keys = append(keys, key)
		lines = append(lines, key+"="+value)
	}

	if _, err := c.UpdateSettings(in.ctx, settings); err != nil {
		return err
	}
	in.printf("%s", escapeLine(strings.Join(lines, " ")))
	return nil
}

// parseClusterSetting returns settings in which only the one that key names is set.
func parseClusterSetting(key, value string) (*pb.Settings, error) {
	switch key {
	case "keep_versions", "keep_runs":
		n, err := parseUint(value, 1)
		if err != nil {
			return nil, exitf(exitUsage, "%s %v", key, err)
		}
		if key == "keep_versions" {
			return &pb.Settings{KeepVersions: n}, nil
		}
		return &pb.Settings{KeepRuns: n}, nil

	case "preemption":
		switch value {
		case "on", "true":
			return &pb.Settings{Preemption: new(true)}, nil
		case "off", "false":
			return &pb.Settings{Preemption: new(false)}, nil
		}
		return nil, exitf(exitUsage, "preemption is on or off, not %q", value)

	case "replace_member_after", "log_retention":
		d, err := time.ParseDuration(value)
		if err != nil {
			return nil, exitf(exitUsage, "%s must be %s, not %q", key, durationHint, value)
		}
		if key == "log_retention" {
			return &pb.Settings{LogRetention: durationpb.New(d)}, nil
		}
		return &pb.Settings{ReplaceMemberAfter: durationpb.New(d)}, nil

	case "network_range":
		return &pb.Settings{NetworkRange: cmp.Or(value, pb.DefaultNetworkRange)}, nil

	case "acme_directory":
		return &pb.Settings{AcmeDirectory: &value}, nil
	case "acme_email":
		return &pb.Settings{AcmeEmail: &value}, nil

	case "notify_url":
		return &pb.Settings{NotifyUrl: &value}, nil
	case "notify_on":
		return &pb.Settings{NotifyOn: pb.Outcome(pb.Outcome_value[value])}, checkOneOf(key, value, []string{"failure", "success", "any"})
	case "notify_format":
		return &pb.Settings{NotifyFormat: pb.Notify_Format(pb.Notify_Format_value[value])}, checkOneOf(key, value, []string{"json", "text"})

	default:
		return nil, checkOneOf("the setting", key, clusterSettingNames)
	}
}
