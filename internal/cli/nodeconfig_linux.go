package cli

import (
	"cmp"
	"io"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/cluster"
	"muster/internal/base/logwriter"
	"muster/internal/base/textfmt"
	"muster/pb"
)

// nodeConfig checks the agent's flags, and turns them into a node's
// configuration. A bad value is reported as a flagError.
func (in *invocation) nodeConfig() (cluster.Config, error) {
	config := cluster.Config{
		DataDir: in.dataDir(),
		Name:    in.String("name"),
		Info: &pb.NodeInfo{
			Datacenter: cmp.Or(in.String("datacenter"), defaultDatacenter),
			Class:      in.String("class"),
		},
	}
	for _, read := range []func(*cluster.Config) error{
		in.readJoinFlags, in.readCapacityFlags, in.readAddressFlags, in.readHTTPFlags, in.readIngressFlags,
		in.readLimitFlags, in.readLogFlags, in.readLabelFlags,
	} {
		if err := read(&config); err != nil {
			return cluster.Config{}, err
		}
	}
	if err := in.readOffer(config.Info); err != nil {
		return cluster.Config{}, err
	}
	return config, nil
}

func (in *invocation) readJoinFlags(config *cluster.Config) error {
	config.Join = in.String("join")
	config.MustJoin = in.Bool("must-join") && !in.Bool("found")
	if !in.IsSet("join") {
		return nil
	}

	if in.Bool("found") {
		return flagErrorf("found", "is for the first host, and join for the others; give one of them")
	}
	// This happens when the command that was to print the token has failed. Going
	// on would found a second cluster.
	if strings.TrimSpace(config.Join) == "" {
		return flagErrorf("join", "is empty; give it a token from `muster token create --role member`")
	}
	return nil
}

func (in *invocation) readCapacityFlags(config *cluster.Config) error {
	cpu, err := in.capacityFlag("cpu", "MHz")
	if err != nil {
		return err
	}
	memory, err := in.capacityFlag("memory", "MiB")
	if err != nil {
		return err
	}
	config.Info.Capacity = &pb.Resources{Cpu: cpu, Memory: memory}
	return nil
}

// capacityFlag returns 0, which stands for what the host can spare, if the flag is empty.
func (in *invocation) capacityFlag(flag, unit string) (uint32, error) {
	text := in.String(flag)
	if text == "" {
		return 0, nil
	}
	n, err := parseUint(text, 1)
	if err != nil {
		return 0, flagErrorf(flag, "%v; the unit is %s", err, unit)
	}
	return n, nil
}

func (in *invocation) readAddressFlags(config *cluster.Config) error {
	listen, err := parseListenAddress(in.String("listen"))
	if err != nil {
		return err
	}
	config.Listen = listen

	config.Advertise = strings.Trim(in.String("advertise"), "[]")
	if ip, _ := netip.ParseAddr(config.Advertise); ip.IsUnspecified() || !isHost(config.Advertise) {
		return flagErrorf("advertise", "must be the name or IP address at which others reach this host, without a port, not %q",
			config.Advertise)
	}

	config.DNS = in.String("dns")
	if config.DNS != "" && !hasPort(config.DNS) {
		return flagErrorf("dns", "must be HOST:PORT, such as 127.0.0.1:8600, not %q", config.DNS)
	}
	return nil
}

// parseListenAddress returns HOST:PORT. It also accepts a host alone, or a port alone.
func parseListenAddress(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		bare := strings.Trim(text, "[]")
		if strings.Trim(bare, "0123456789") == "" {
			host, port = "127.0.0.1", bare
		} else {
			host, port = bare, defaultPort
		}
	}

	// The last port will not do, because the node needs the next one too.
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil || n == 0 || n == math.MaxUint16 || !isHost(host) {
		return "", flagErrorf("listen", "must be HOST:PORT with a port from 1 to 65534, such as 0.0.0.0:%s, not %q",
			defaultPort, text)
	}
	return net.JoinHostPort(host, port), nil
}

// isHost reports whether text is an IP address, or could be a host's name.
func isHost(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil || !strings.ContainsAny(text, ":/ ,=")
}

func (in *invocation) readHTTPFlags(config *cluster.Config) error {
	listen, certFile, keyFile := in.String("http"), in.String("http-cert"), in.String("http-key")
	if listen != "" && !hasPort(listen) {
		return flagErrorf("http", "must be HOST:PORT, such as 127.0.0.1:7480, not %q", listen)
	}
	if certFile == "" && keyFile != "" {
		return flagErrorf("http-key", "needs --http-cert")
	}
	canUseCert := keyFile != "" && listen != ""
	if certFile != "" && !canUseCert {
		return flagErrorf("http-cert", "needs --http-key and --http")
	}
	config.HTTP = cluster.HTTPConfig{Listen: listen, CertFile: certFile, KeyFile: keyFile}
	return nil
}

func (in *invocation) readIngressFlags(config *cluster.Config) (err error) {
	ingress := &config.Ingress
	for flag, address := range map[string]*string{"ingress-http": &ingress.HTTP, "ingress-https": &ingress.HTTPS} {
		*address = in.String(flag)
		if *address != "" && (!hasPort(*address) || strings.HasSuffix(*address, ":0")) {
			return flagErrorf(flag, "must be HOST:PORT, or :PORT for every address, not %q", *address)
		}
	}
	if ingress.IsOn() && ingress.HTTP == ingress.HTTPS {
		return flagErrorf("ingress-https", "must differ from --ingress-http")
	}
	for _, text := range in.StringSlice("ingress-trust") {
		prefix, err := netip.ParsePrefix(text)
		if address, notAnAddress := netip.ParseAddr(text); notAnAddress == nil {
			prefix, err = address.Prefix(address.BitLen())
		}
		if err != nil {
			return flagErrorf("ingress-trust", "must be an address, or a network such as 10.0.0.0/24, not %q", text)
		}
		ingress.Trusted = append(ingress.Trusted, prefix)
	}
	if path := in.String("ingress-log"); path != "" {
		ingress.AccessLog, err = filepath.Abs(path)
	}

	for flag, isGiven := range map[string]bool{"ingress-trust": len(ingress.Trusted) > 0, "ingress-log": ingress.AccessLog != ""} {
		if isGiven && !ingress.IsOn() {
			return flagErrorf(flag, "needs --ingress-http or --ingress-https")
		}
	}
	return err
}

func (in *invocation) readLimitFlags(config *cluster.Config) error {
	timeout, err := time.ParseDuration(in.String("node-timeout"))
	if err != nil || timeout < time.Second {
		return flagErrorf("node-timeout", "must be a duration of 1s or more, with its unit, not %q", in.String("node-timeout"))
	}
	config.Info.Timeout = durationpb.New(timeout)

	quota, err := humanize.ParseBytes(in.String("quota"))
	if err != nil || quota < humanize.MiByte || quota > humanize.TiByte {
		return flagErrorf("quota", "must be a size from 1MiB to 1TiB, such as 8GiB, not %q", in.String("quota"))
	}
	config.Quota = int64(quota)

	lifetime, err := time.ParseDuration(in.String("cert-lifetime"))
	if err != nil || lifetime < 2*time.Second || lifetime > cluster.MaxCertLifetime {
		return flagErrorf("cert-lifetime", "must be a duration from 2s to %s, not %q",
			textfmt.Duration(cluster.MaxCertLifetime), in.String("cert-lifetime"))
	}
	config.CertLifetime = lifetime
	return nil
}

func (in *invocation) readLogFlags(config *cluster.Config) error {
	var level slog.Level
	levelName := strings.Replace(strings.ToLower(in.String("log-level")), "warning", "warn", 1)
	if err := level.UnmarshalText([]byte(levelName)); err != nil {
		return flagErrorf("log-level", "is debug, info, warn or error, not %q", in.String("log-level"))
	}

	options := &slog.HandlerOptions{Level: level}
	switch strings.ToLower(in.String("log-format")) {
	case "text":
		config.Log = logwriter.NewLogger(in.stderr, func(w io.Writer) slog.Handler { return slog.NewTextHandler(w, options) })
	case "json":
		config.Log = logwriter.NewLogger(in.stderr, func(w io.Writer) slog.Handler { return slog.NewJSONHandler(w, options) })
	default:
		return flagErrorf("log-format", "is text or json, not %q", in.String("log-format"))
	}
	return nil
}

func (in *invocation) readLabelFlags(config *cluster.Config) error {
	config.Info.Labels = map[string]string{}
	for _, label := range splitList(in.StringSlice("label"), "=") {
		key, value, ok := strings.Cut(strings.ToValidUTF8(label, "?"), "=")
		if !ok || key == "" {
			return flagErrorf("label", "must be KEY=VALUE, not %q", label)
		}
		config.Info.Labels[key] = value
	}
	return nil
}

// splitList returns the items of a flag that can be repeated, and also takes
// several items between commas. A value is split only if each part then contains
// mark, so with the mark "=", "a=1,b=2" is two items and "a=1,2" is one.
func splitList(values []string, mark string) []string {
	lacksMark := func(part string) bool { return !strings.Contains(part, mark) }

	var items []string
	for _, value := range values {
		parts := strings.Split(value, ",")
		if slices.ContainsFunc(parts, lacksMark) {
			parts = []string{value}
		}
		for _, part := range parts {
			if item := strings.TrimSpace(part); item != "" {
				items = append(items, item)
			}
		}
	}
	return items
}
