package artifact

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
)

// measureInterval is how often a clone's size is looked at, as git has no limit of its own.
const measureInterval = time.Second

var commitID = regexp.MustCompile(`^[0-9a-f]{7,64}$`)

// fromTheAgent is what git needs of the agent's environment to reach a server.
var fromTheAgent = strings.Fields("PATH SSL_CERT_FILE SSL_CERT_DIR http_proxy https_proxy no_proxy HTTPS_PROXY NO_PROXY")

func (req Request) clone(ctx context.Context, tree string) error {
	spec := req.Spec
	if strings.HasPrefix(spec.Ref, "-") {
		return fmt.Errorf("%q is not a branch, a tag or a commit", spec.Ref)
	}
	env, err := req.gitEnvironment()
	if err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(ctx)
	var measuring sync.WaitGroup
	defer measuring.Wait()
	defer end(nil)
	measuring.Go(func() { end(req.Limits.watch(ctx, tree)) })

	clone := []string{"clone", "--quiet", "--no-checkout", "--template="}
	if spec.Depth > 0 && !commitID.MatchString(spec.Ref) { // a shallow clone could lack the commit
		if clone = append(clone, "--depth", strconv.Itoa(int(spec.Depth))); spec.Ref != "" {
			clone = append(clone, "--branch", spec.Ref)
		}
	}
	for _, args := range [][]string{
		append(clone, "--", spec.Source, "."),
		{"checkout", "--quiet", "--force", cmp.Or(spec.Ref, "HEAD"), "--"},
		{"submodule", "--quiet", "update", "--init", "--recursive"},
	} {
		if err := req.git(ctx, tree, env, args); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	return nil
}

// gitEnvironment gives git no way to the node's own repositories, and none of the agent's credentials.
func (req Request) gitEnvironment() ([]string, error) {
	key := filepath.Join(req.Scratch, "key")
	content, err := base64.StdEncoding.DecodeString(req.Spec.Sshkey)
	if err != nil {
		return nil, errors.New("its sshkey is not in base64")
	}
	env := []string{
		"HOME=" + req.Scratch, "LC_ALL=C", "GIT_TERMINAL_PROMPT=0", "GIT_ALLOW_PROTOCOL=http:https:ssh:git",
		"GIT_HTTP_LOW_SPEED_LIMIT=1", fmt.Sprintf("GIT_HTTP_LOW_SPEED_TIME=%.0f", req.Limits.Stall.Seconds()),
		"KEY=" + key, `GIT_SSH_COMMAND=ssh -F none -o BatchMode=yes -o IdentitiesOnly=yes -i "$KEY"`,
	}
	if req.Spec.Insecure {
		env = append(env, "GIT_SSL_NO_VERIFY=1")
	}
	for _, name := range fromTheAgent {
		if value, set := os.LookupEnv(name); set {
			env = append(env, name+"="+value)
		}
	}
	var settings int
	for name, value := range req.Spec.Headers {
		env = append(env, fmt.Sprintf("GIT_CONFIG_KEY_%d=http.%s.extraHeader", settings, req.Spec.Source), fmt.Sprintf("GIT_CONFIG_VALUE_%d=%s: %s", settings, name, value))
		settings++
	}
	return append(env, "GIT_CONFIG_COUNT="+strconv.Itoa(settings)), os.WriteFile(key, content, 0o600)
}

func (req Request) git(ctx context.Context, dir string, env, args []string) error {
	var said lastWords
	cmd := exec.CommandContext(ctx, "git", args...)
	cmd.Dir, cmd.Env, cmd.Stderr, cmd.WaitDelay = dir, env, &said, time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	switch err := cmd.Run(); {
	case errors.Is(err, exec.ErrNotFound):
		return errors.New("git is not installed on this node")
	case err != nil:
		text := strings.ReplaceAll(strings.Join(strings.Fields(string(said)), " "), req.Spec.Source, Name(req.Spec.Source))
		return fmt.Errorf("git %s failed: %s", args[0], textfmt.Clip(cmp.Or(text, err.Error()), 200))
	}
	return nil
}

// lastWords keeps the end of what is written to it.
type lastWords []byte

func (l *lastWords) Write(p []byte) (int, error) {
	all := append(*l, p...)
	*l = bytes.Clone(all[max(0, len(all)-4096):])
	return len(p), nil
}

// watch returns when ctx ends, or with an error when dir has outgrown the limits.
func (l Limits) watch(ctx context.Context, dir string) (err error) {
	for err == nil && loop.Sleep(ctx, measureInterval) {
		var size int64
		var files int
		err = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
			if err != nil {
				return nil // git has just removed it
			}
			if info, err := entry.Info(); err == nil {
				size += info.Size()
			}
			if files++; files > l.Files {
				return tooMany(l.Files)
			} else if size > l.Bytes {
				return tooLarge(l.Bytes)
			}
			return nil
		})
	}
	return err
}
