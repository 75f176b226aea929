package docker

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/moby/moby/api/types/registry"

	"muster/internal/testing/expect"
	"muster/pb"
)

// What needs an engine is tested in internal/testing/drivertest.

func TestCredentialsOfTheAgentsUser(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("DOCKER_CONFIG", dir)
	t.Setenv("PATH", dir)
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{
		"auths": {"https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="}},
		"credHelpers": {"helped.test": "own", "token.test": "own", "unknown.test": "own"}}`), 0o600))
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "docker-credential-own"), []byte(`#!/bin/sh
		read -r server
		case $1/$server in
		get/helped.test) echo '{"Username": "me", "Secret": "s"}';;
		get/token.test) echo '{"Username": "<token>", "Secret": "t"}';;
		*) echo credentials not found in native keychain; exit 1;;
		esac`), 0o755))
	for domain, want := range map[string]registry.AuthConfig{
		hubDomain:      {Username: "hub", Password: "a:b", ServerAddress: hubServer},
		"helped.test":  {Username: "me", Password: "s", ServerAddress: "helped.test"},
		"token.test":   {IdentityToken: "t", ServerAddress: "token.test"},
		"unknown.test": {},
		"other.test":   {},
	} {
		if got, err := credentials(t.Context(), nil, domain); got != want || err != nil {
			t.Errorf("%s: got %+v, %v", domain, got, err)
		}
	}
	own, err := credentials(t.Context(), &pb.RegistryAuth{Username: "task", Password: "p", ServerAddress: "own.test"}, hubDomain)
	if want := (registry.AuthConfig{Username: "task", Password: "p", ServerAddress: "own.test"}); own != want || err != nil {
		t.Errorf("a task with its own gets %+v, %v", own, err)
	}
}

func TestThePauseProgramSleeps(t *testing.T) {
	program, err := pauseProgram(runtime.GOARCH)
	expect.SkipUnless(t, err == nil, "an amd64 or arm64 processor")
	path := filepath.Join(t.TempDir(), "hold")
	expect.NoError(t, os.WriteFile(path, program, 0o755))
	cmd := exec.Command(path)
	expect.NoError(t, cmd.Start())
	defer func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}()

	expect.Eventually(t, "it to sleep", func() bool {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", cmd.Process.Pid))
		return strings.Contains(string(stat), "(hold) S ")
	})
}
