package cli

import (
	"net/url"
	"os"
	"slices"

	"golang.org/x/net/http/httpproxy"

	"muster/cluster"
)

// readProxyFlags reads the proxy for artifacts. The usual variables do not count, since
// an agent may have inherited those by accident. It must come after readLogFlags.
func (in *invocation) readProxyFlags(config *cluster.Config) error {
	address, exceptions := in.String("artifact-proxy"), in.String("artifact-no-proxy")
	if address == "" {
		if exceptions != "" {
			return flagErrorf("artifact-no-proxy", "needs --artifact-proxy")
		}
		isSet := func(name string) bool { return os.Getenv(name) != "" }
		if slices.ContainsFunc([]string{"HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"}, isSet) {
			config.Log.Warn("artifacts are not fetched through the proxy in the agent's environment; if they should be, set --artifact-proxy")
		}
		return nil
	}

	// The message leaves the address out, as it may hold a password.
	proxy, err := url.Parse(address)
	if err != nil || proxy.Host == "" || !slices.Contains([]string{"http", "https", "socks5", "socks5h"}, proxy.Scheme) {
		return flagErrorf("artifact-proxy", "must be a URL with the scheme http, https or socks5, such as http://proxy.example.com:3128")
	}
	config.ArtifactProxy = httpproxy.Config{HTTPProxy: address, HTTPSProxy: address, NoProxy: exceptions}
	return nil
}
