package cli

import (
	"cmp"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/cluster"
	"muster/internal/base/textfmt"
	"muster/pb"
)

func (in *invocation) nodeConfig() (cluster.Config, error) {
	info := &pb.NodeInfo{
		Datacenter: cmp.Or(in.String("datacenter"), defaultDatacenter), Class: in.String("class"),
		Labels: map[string]string{}, Capacity: &pb.Resources{},
	}
	config := cluster.Config{
		DataDir: in.dataDir(), Name: in.String("name"), Join: in.String("join"),
		Advertise: strings.Trim(in.String("advertise"), "[]"), DNS: in.String("dns"), Info: info,
		HTTP:     cluster.HTTPConfig{Listen: in.String("http"), CertFile: in.String("http-cert"), KeyFile: in.String("http-key")},
		MustJoin: in.Bool("must-join") && !in.Bool("found"),
	}
	if in.Bool("found") && in.IsSet("join") {
		return config, exitf(exitUsage, "--found is for the first host, and join for the others; give one of them")
	}
	// As when the command that was to print the token has failed. Going on would found a second cluster.
	if in.IsSet("join") && strings.TrimSpace(config.Join) == "" {
		return config, exitf(exitUsage, "--join is empty; give it a token from `muster token create --role member`")
	}
	for flag, amount := range map[string]*uint32{"cpu": &info.Capacity.Cpu, "memory": &info.Capacity.Memory} {
		if text := in.String(flag); text != "" {
			n, err := wholeNumber("--"+flag, text, 1)
			if err != nil {
				return config, fmt.Errorf("%w; the unit is %s", err, cmp.Or(when(flag == "cpu", "MHz"), "MiB"))
			}
			*amount = n
		}
	}
	var err error
	if config.Listen, err = listenAddress(in.String("listen")); err != nil {
		return config, err
	}
	if ip, _ := netip.ParseAddr(config.Advertise); ip.IsUnspecified() || !isHost(config.Advertise) {
		return config, exitf(exitUsage, "--advertise must be the name or IP address at which others reach this host, without a port, not %q", config.Advertise)
	}
	if config.DNS != "" && !hasPort(config.DNS) {
		return config, exitf(exitUsage, "--dns must be HOST:PORT, such as 127.0.0.1:8600, not %q", config.DNS)
	}
	if err := checkHTTP(config.HTTP); err != nil {
		return config, err
	}
	timeout, err := time.ParseDuration(in.String("node-timeout"))
	if err != nil || timeout < time.Second {
		return config, exitf(exitUsage, "--node-timeout must be a duration of 1s or more, with its unit, not %q", in.String("node-timeout"))
	}
	info.Timeout = durationpb.New(timeout)
	quota, err := humanize.ParseBytes(in.String("quota"))
	if err != nil || quota < 1<<20 || quota > 1<<40 {
		return config, exitf(exitUsage, "--quota must be a size from 1MiB to 1TiB, such as 8GiB, not %q", in.String("quota"))
	}
	config.Quota = int64(quota)
	if config.CertLifetime, err = time.ParseDuration(in.String("cert-lifetime")); err != nil || config.CertLifetime < 2*time.Second || config.CertLifetime > cluster.MaxCertLifetime {
		return config, exitf(exitUsage, "--cert-lifetime must be a duration from 2s to %s, not %q", textfmt.Duration(cluster.MaxCertLifetime), in.String("cert-lifetime"))
	}
	if config.Log, err = in.logger(); err != nil {
		return config, err
	}

	for _, label := range splitList(in.StringSlice("label"), "=") {
		key, value, ok := strings.Cut(strings.ToValidUTF8(label, "?"), "=")
		if !ok || key == "" {
			return config, exitf(exitUsage, "--label must be KEY=VALUE, not %q", label)
		}
		info.Labels[key] = value
	}
	return config, in.readOffer(info)
}

// listenAddress completes a host alone, or a port alone.
func listenAddress(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		if host, port = strings.Trim(text, "[]"), defaultPort; strings.Trim(host, "0123456789") == "" {
			host, port = "127.0.0.1", host
		}
	}
	// The node needs the next port too.
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || n == math.MaxUint16 || !isHost(host) {
		return "", exitf(exitUsage, "--listen must be HOST:PORT with a port from 1 to 65534, such as 0.0.0.0:%s, not %q", defaultPort, text)
	}
	return net.JoinHostPort(host, port), nil
}

// isHost reports whether text is an IP address, or could be a host's name.
func isHost(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil || !strings.ContainsAny(text, ":/ ,=")
}

func checkHTTP(c cluster.HTTPConfig) error {
	switch {
	case c.Listen != "" && !hasPort(c.Listen):
		return exitf(exitUsage, "--http must be HOST:PORT, such as 127.0.0.1:7480, not %q", c.Listen)
	case c.CertFile == "" && c.KeyFile != "":
		return exitf(exitUsage, "--http-key needs --http-cert")
	case c.CertFile != "" && (c.KeyFile == "" || c.Listen == ""):
		return exitf(exitUsage, "--http-cert needs --http-key and --http")
	}
	return nil
}

func (in *invocation) logger() (*slog.Logger, error) {
	var level slog.Level
	if level.UnmarshalText([]byte(strings.Replace(strings.ToLower(in.String("log-level")), "warning", "warn", 1))) != nil {
		return nil, exitf(exitUsage, "--log-level is debug, info, warn or error, not %q", in.String("log-level"))
	}
	switch options := (&slog.HandlerOptions{Level: level}); strings.ToLower(in.String("log-format")) {
	case "text":
		return slog.New(slog.NewTextHandler(in.err, options)), nil
	case "json":
		return slog.New(slog.NewJSONHandler(in.err, options)), nil
	}
	return nil, exitf(exitUsage, "--log-format is text or json, not %q", in.String("log-format"))
}

// splitList splits each value at its commas, if every part then contains mark.
func splitList(values []string, mark string) (all []string) {
	for _, value := range values {
		parts := strings.Split(value, ",")
		if slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(part, mark) }) {
			parts = []string{value}
		}
		for _, part := range parts {
			if part = strings.TrimSpace(part); part != "" {
				all = append(all, part)
			}
		}
	}
	return all
}
