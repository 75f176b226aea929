package artifact

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"muster/internal/base/textfmt"
)

var commitID = regexp.MustCompile(`^[0-9a-f]{7,64}$`)

// inheritedEnv names the variables of the agent's environment that git needs to reach a server.
var inheritedEnv = strings.Fields("PATH SSL_CERT_FILE SSL_CERT_DIR http_proxy https_proxy no_proxy HTTPS_PROXY NO_PROXY")

// stageGit clones the source into dir, and checks out the ref with its submodules.
func (req Request) stageGit(ctx context.Context, dir string) error {
	spec := req.Spec
	if strings.HasPrefix(spec.Ref, "-") {
		return fmt.Errorf("%q is not a branch, a tag or a commit", spec.Ref)
	}
	keyPath, err := req.writeSSHKey()
	if err != nil {
		return err
	}
	env := req.gitEnv(keyPath)

	ctx, cancel := context.WithCancelCause(ctx)
	var monitor sync.WaitGroup
	defer monitor.Wait()
	defer cancel(nil)
	monitor.Go(func() { cancel(req.Limits.monitorDir(ctx, dir)) })

	clone := []string{"clone", "--quiet", "--no-checkout", "--template="}
	// A ref that is a commit gets a full clone, since a shallow one could lack it.
	if spec.Depth > 0 && !commitID.MatchString(spec.Ref) {
		clone = append(clone, "--depth", strconv.Itoa(int(spec.Depth)))
		if spec.Ref != "" {
			clone = append(clone, "--branch", spec.Ref)
		}
	}
	for _, args := range [][]string{
		append(clone, "--", spec.Source, "."),
		{"checkout", "--quiet", "--force", cmp.Or(spec.Ref, "HEAD"), "--"},
		{"submodule", "--quiet", "update", "--init", "--recursive"},
	} {
		if err := req.runGit(ctx, dir, env, args); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	return nil
}

// writeSSHKey writes the artifact's key, which may be empty, to a file, and returns its path.
func (req Request) writeSSHKey() (string, error) {
	key, err := base64.StdEncoding.DecodeString(req.Spec.Sshkey)
	if err != nil {
		return "", errors.New("its sshkey is not in base64")
	}
	path := filepath.Join(req.Scratch, "key")
	return path, os.WriteFile(path, key, 0o600)
}

// gitEnv returns an environment in which git can reach neither the node's own repositories nor the agent's credentials.
func (req Request) gitEnv(keyPath string) []string {
	env := []string{
		"HOME=" + req.Scratch,
		"LC_ALL=C",
		"GIT_TERMINAL_PROMPT=0",
		"GIT_ALLOW_PROTOCOL=http:https:ssh:git",
		"GIT_HTTP_LOW_SPEED_LIMIT=1",
		fmt.Sprintf("GIT_HTTP_LOW_SPEED_TIME=%.0f", req.Limits.Stall.Seconds()),
		"KEY=" + keyPath,
		`GIT_SSH_COMMAND=ssh -F none -o BatchMode=yes -o IdentitiesOnly=yes -i "$KEY"`,
	}
	if req.Spec.Insecure {
		env = append(env, "GIT_SSL_NO_VERIFY=1")
	}
	for _, name := range inheritedEnv {
		if value, set := os.LookupEnv(name); set {
			env = append(env, name+"="+value)
		}
	}

	// Each header is a setting for the source's URL alone, so that a submodule elsewhere does not get it.
	var settings int
	for name, value := range req.Spec.Headers {
		env = append(env,
			fmt.Sprintf("GIT_CONFIG_KEY_%d=http.%s.extraHeader", settings, req.Spec.Source),
			fmt.Sprintf("GIT_CONFIG_VALUE_%d=%s: %s", settings, name, value))
		settings++
	}
	return append(env, "GIT_CONFIG_COUNT="+strconv.Itoa(settings))
}

// runGit runs one git command. Its error quotes what git printed, without the source's credentials.
func (req Request) runGit(ctx context.Context, dir string, env, args []string) error {
	var stderr tailBuffer
	cmd := exec.CommandContext(ctx, "git", args...)
	cmd.Dir = dir
	cmd.Env = env
	cmd.Stderr = &stderr
	cmd.WaitDelay = time.Second
	// Git starts helpers of its own, so it gets a process group that can be killed as a whole.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }

	// The kernel sends that signal when the thread that started git ends, which another goroutine could bring about.
	runtime.LockOSThread()
	err := cmd.Run()
	runtime.UnlockOSThread()
	if err == nil {
		return nil
	}
	if errors.Is(err, exec.ErrNotFound) {
		return errors.New("git is not installed on this node")
	}
	text := strings.Join(strings.Fields(string(stderr)), " ")
	text = strings.ReplaceAll(text, req.Spec.Source, DisplayName(req.Spec.Source))
	return fmt.Errorf("git %s failed: %s", args[0], textfmt.Truncate(cmp.Or(text, err.Error()), 200))
}

// tailBuffer keeps the last 4 KiB that are written to it.
type tailBuffer []byte

func (b *tailBuffer) Write(p []byte) (int, error) {
	all := append(*b, p...)
	*b = bytes.Clone(all[max(0, len(all)-4096):])
	return len(p), nil
}
