package driver

import (
	"fmt"
	"os"
	"strings"

	"muster/pb"
)

// HostResolvConf is where every system keeps its DNS settings.
const HostResolvConf = "/etc/resolv.conf"

// WriteResolvConf writes a task's own resolv.conf at path. For each setting that
// dns leaves empty, it keeps the lines of the file at basePath.
func WriteResolvConf(path, basePath string, dns *pb.Dns) error {
	base, _ := os.ReadFile(basePath) // without it there is nothing to inherit
	settings := []struct {
		keyword string
		values  []string
	}{
		{keyword: "nameserver", values: dns.Servers},
		{keyword: "search", values: dns.Searches},
		{keyword: "options", values: dns.Options},
	}

	var conf strings.Builder
	for _, setting := range settings {
		// Splitting on white space keeps a value with a newline from adding lines of its own.
		values := strings.Fields(strings.Join(setting.values, " "))
		switch {
		case len(values) == 0:
			for line := range strings.Lines(string(base)) {
				if strings.HasPrefix(line, setting.keyword) {
					fmt.Fprintln(&conf, strings.TrimSpace(line))
				}
			}
		case setting.keyword == "nameserver":
			for _, server := range values {
				fmt.Fprintln(&conf, setting.keyword, server)
			}
		default:
			fmt.Fprintln(&conf, setting.keyword, strings.Join(values, " "))
		}
	}

	if err := os.WriteFile(path, []byte(conf.String()), 0o644); err != nil {
		return err
	}
	return os.Chmod(path, 0o644) // the task must be able to read it, whatever the agent's umask
}
