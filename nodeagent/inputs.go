package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"muster/internal/job/render"
	"muster/nodeagent/internal/artifact"
	"muster/pb"
)

// A task's inputs are its artifacts and its templates. What has been done about
// them is noted out of the tasks' sight, so that a new agent does not do it again:
//
//	allocs/ID/.inputs/TASK/artifact-N   it is in place
//	allocs/ID/.inputs/TASK/template-N   a digest of the result that the task was last told of
const notesDir = ".inputs"

// maxEnvBytes bounds a template with env = true. The kernel takes little more.
const maxEnvBytes = 1 << 20

func hasInputs(t *pb.Task) bool { return len(t.Artifacts)+len(t.Templates) > 0 }

func (e *environment) note(kind string, index int) string {
	return filepath.Join(e.agent.allocDir(e.order.Alloc), notesDir, e.task.Name, kind+"-"+strconv.Itoa(index))
}

// prepareInputs puts the artifacts and the templates in place, and adds the variables that those make.
func (s *start) prepareInputs() error {
	if !hasInputs(s.task) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(s.note("", 0)), 0o700); err != nil {
		return err
	}
	defer s.waiting("")
	for i, spec := range s.task.Artifacts {
		if _, err := os.Stat(s.note("artifact", i)); err == nil {
			continue
		}
		if err := s.fetch(resolved(s.environment, spec), i); err != nil {
			return err
		}
	}
	if s.templates == nil {
		return nil
	}
	s.waiting("waiting for the leader to send what its templates read")
	if err := s.templates.prepare(s.ctx, s.environment); err != nil {
		return err
	}
	return s.addTemplateEnv()
}

func (s *start) fetch(spec *pb.Artifact, index int) error {
	s.waiting("fetching " + artifact.Name(spec.Source))
	root, destination, err := s.open(spec.Destination)
	if err != nil {
		return fmt.Errorf("artifact %s: %w", artifact.Name(spec.Source), err)
	}
	defer root.Close()
	req := artifact.Request{Spec: spec, Root: root, Destination: destination, Scratch: s.note("scratch", index), Limits: artifact.LimitsFor(root.Name())}
	if uid, gid := s.owner(); spec.Chown && uid >= 0 {
		req.Owner = &artifact.Owner{UID: uid, GID: gid}
	}
	if err := artifact.Fetch(s.ctx, req); err != nil {
		return err
	}
	return os.WriteFile(s.note("artifact", index), nil, 0o600)
}

// open returns the directory that a resolved task path is in, and its name there.
func (e *environment) open(path string) (*os.Root, string, error) {
	dir, name := e.dirs.Split(path)
	if !filepath.IsLocal(name) {
		return nil, "", fmt.Errorf("the path %s leads out of the task's directory", path)
	}
	root, err := os.OpenRoot(dir)
	return root, name, err
}

// owner returns the ids of the task's user, or -1 where that is the agent's or only an image knows it.
func (e *environment) owner() (uid, gid int) {
	if user, _ := e.user(); user != nil {
		return int(user.Uid), int(user.Gid)
	}
	id := func(text string) int {
		if n, err := strconv.ParseUint(text, 10, 31); err == nil && os.Geteuid() == 0 {
			return int(n)
		}
		return -1
	}
	user, group, _ := strings.Cut(e.task.User, ":")
	return id(user), id(group)
}

// openRegular does not wait on a pipe, or open a device, that a task has left in a file's place.
func openRegular(root *os.Root, name string, flag int) (*os.File, error) {
	if info, err := root.Stat(name); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", name)
	}
	return root.OpenFile(name, flag|unix.O_NONBLOCK, 0)
}

func (e *environment) readFile(path string, limit int64) (string, error) {
	root, name, err := e.open(path)
	if err != nil {
		return "", err
	}
	defer root.Close()
	file, err := openRegular(root, name, os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("there is no file %s in the task's directory", path)
	} else if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(content)) > limit {
		err = fmt.Errorf("%s is larger than the limit of %d MiB", path, limit>>20)
	}
	return string(content), err
}

// addTemplateEnv reads the variables from the files, which are the only place where the node keeps them.
func (e *environment) addTemplateEnv() error {
	all := map[string]string{}
	for _, spec := range e.task.Templates {
		if !spec.Env {
			continue
		}
		text, err := e.readFile(e.expand(spec.Destination), maxEnvBytes)
		if err != nil {
			return aboutTemplate(spec, err)
		}
		env, err := render.ParseEnv(text)
		if err != nil {
			return aboutTemplate(spec, err)
		}
		maps.Copy(all, env)
	}
	e.variables, e.secrets = maps.Clone(e.variables), all
	for name := range e.expandAll(e.task.Env) {
		e.variables[name] = (&environment{variables: all, node: e.node}).expand(e.variables[name])
	}
	maps.Copy(e.variables, all)
	return nil
}

func aboutTemplate(spec *pb.Template, err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return err
	}
	return fmt.Errorf("template %s: %w", spec.Destination, err)
}

// conceal puts back the ${name} of each value from a template, in text that is
// meant for a status. A value too short to be a secret would only garble it.
func (e *environment) conceal(text string) string {
	const shortest = 4
	if len(e.secrets) == 0 {
		return text
	}
	var pairs []string
	longestFirst := func(a, b string) int { return cmp.Compare(len(e.secrets[b]), len(e.secrets[a])) }
	for _, name := range slices.SortedFunc(maps.Keys(e.secrets), longestFirst) {
		if value := e.secrets[name]; len(value) >= shortest {
			quoted := strconv.Quote(value)
			pairs = append(pairs, value, "${"+name+"}", quoted[1:len(quoted)-1], "${"+name+"}")
		}
	}
	// A text may have been clipped in the middle of a value, which may hold another.
	kept, end := text, ""
	if clipped, is := strings.CutSuffix(text, "…"); is {
		for name, value := range e.secrets {
			for n := min(len(value), len(clipped)); n >= shortest && len(clipped)-n < len(kept); n-- {
				if rest, found := strings.CutSuffix(clipped, value[:n]); found {
					kept, end = rest, "${"+name+"}…"
				}
			}
		}
	}
	return strings.NewReplacer(pairs...).Replace(kept) + end
}

// concealer returns conceal for what a task, or a script beside it, has printed. It may be called off the loop.
func (r *runner) concealer(t *task) func(string) string {
	if t.templates == nil {
		return func(text string) string { return text }
	}
	e := r.environment(r.spec(t))
	return func(text string) string {
		e := *e
		_ = e.addTemplateEnv() // a task that has removed the file has put its values out of reach
		return e.conceal(text)
	}
}

func (e *environment) concealed(err error) error {
	if err == nil || len(e.secrets) == 0 {
		return err
	}
	return errors.New(e.conceal(status.Convert(err).Message()))
}
