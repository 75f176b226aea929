package docker

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"

	"github.com/moby/moby/api/types/registry"

	"muster/pb"
)

// The docker command keeps the credentials for Docker Hub under another name than its images have.
const (
	hubDomain = "docker.io"
	hubServer = "https://index.docker.io/v1/"
)

// clientConfig is the part of the docker command's config.json that holds credentials.
type clientConfig struct {
	Auths       map[string]registry.AuthConfig
	CredHelpers map[string]string
	CredsStore  string
}

// credentials returns the task's own, or else those with which the agent's user has logged in to the registry.
func credentials(ctx context.Context, own *pb.RegistryAuth, domain string) (registry.AuthConfig, error) {
	if own != nil {
		return registry.AuthConfig{Username: own.Username, Password: own.Password, ServerAddress: own.ServerAddress}, nil
	}
	server := domain
	if domain == hubDomain {
		server = hubServer
	}

	// A file with an error in one part may still have these credentials in another.
	config, err := readClientConfig()
	if helper := cmp.Or(config.CredHelpers[server], config.CredsStore); helper != "" {
		return askHelper(ctx, helper, server)
	}
	for address, auth := range config.Auths {
		if hostOf(address) != hostOf(server) {
			continue
		}
		if pair, _ := base64.StdEncoding.DecodeString(auth.Auth); len(pair) > 0 {
			auth.Username, auth.Password, _ = strings.Cut(string(pair), ":")
		}
		auth.Auth = ""
		auth.ServerAddress = server
		return auth, nil
	}
	return registry.AuthConfig{}, err
}

// hostOf returns a registry's address without any scheme or path.
func hostOf(address string) string {
	address = strings.TrimPrefix(address, "https://")
	address = strings.TrimPrefix(address, "http://")
	host, _, _ := strings.Cut(address, "/")
	return host
}

func clientConfigPath() string {
	home := os.Getenv("HOME")
	if home == "" { // as in a system service
		if self, err := user.Current(); err == nil {
			home = self.HomeDir
		}
	}
	return filepath.Join(cmp.Or(os.Getenv("DOCKER_CONFIG"), filepath.Join(home, ".docker")), "config.json")
}

// readClientConfig returns an empty config if there is no file.
func readClientConfig() (clientConfig, error) {
	var config clientConfig
	path := clientConfigPath()
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return config, nil
	}
	if err == nil {
		err = json.Unmarshal(bytes.TrimPrefix(content, []byte("\ufeff")), &config)
	}
	if err != nil {
		return config, fmt.Errorf("reading %s: %w", path, err)
	}
	return config, nil
}

// askHelper runs one of the docker command's credential helpers.
func askHelper(ctx context.Context, helper, server string) (registry.AuthConfig, error) {
	program := "docker-credential-" + helper
	cmd := exec.CommandContext(ctx, program, "get")
	cmd.Stdin = strings.NewReader(server)
	out, err := cmd.Output()
	if err != nil && bytes.Contains(out, []byte("credentials not found")) {
		return registry.AuthConfig{}, nil
	}
	if err != nil {
		return registry.AuthConfig{}, fmt.Errorf("asking %s: %w", program, err)
	}

	var answer struct{ Username, Secret string }
	if err := json.Unmarshal(out, &answer); err != nil {
		// The decoder's error might quote the secret.
		return registry.AuthConfig{}, fmt.Errorf("asking %s: its answer is not JSON", program)
	}
	if answer.Username == "<token>" {
		return registry.AuthConfig{IdentityToken: answer.Secret, ServerAddress: server}, nil
	}
	return registry.AuthConfig{Username: answer.Username, Password: answer.Secret, ServerAddress: server}, nil
}
