package docker

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/moby/moby/api/types/registry"

	"muster/internal/testing/expect"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// What needs an engine is tested in internal/testing/drivertest.

// Agents die at random, also in the middle of a write, and the engine sends each of them all its output from the start.
func TestOutputIsCopiedOnceHoweverAgentsEnd(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		dir := t.TempDir()
		expect.NoError(t, os.Mkdir(stateDir(dir), 0o700))
		a := &attempt{Driver: &Driver{config: driver.Config{DataDir: dir}}, key: driver.Key{Alloc: "aa", Task: "main"}}
		a.record.Store(&pb.Container{Process: &pb.Process{LogDir: dir, Logs: &pb.Logs{MaxFiles: 10, MaxFileSize: 1}}})

		var messages []string
		var want strings.Builder
		at := time.Unix(1e9, 0)
		for len(messages) < 200 {
			text := fmt.Sprintf("%d %s\n", len(messages), strings.Repeat("x", random.IntN(16<<10)))
			messages = append(messages, at.UTC().Format(time.RFC3339Nano)+" "+text)
			want.WriteString(text)
			at = at.Add(time.Duration(random.IntN(2))) // many share a timestamp
		}

		// Each round is one agent, which gets a little further than the last.
		for reached := 0; reached < len(messages); {
			reached = min(len(messages), reached+random.IntN(30))
			o := a.openOutput(false)
			s := o.streams[0]
			s.rewind()
			for i, message := range messages[:reached] {
				if i == reached-1 && reached < len(messages) {
					message = message[:len(message)-random.IntN(3)]
				}
				_, _ = io.WriteString(s, message)
			}
			s.log.Suspend()
			o.checkpointFile.Close()
		}

		if got := tasklog.Tail(dir, 10<<20); got != want.String() {
			t.Fatalf("seed %d: the log has %d bytes, want %d", seed, len(got), want.Len())
		}
	}
}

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
