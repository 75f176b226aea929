package template

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"strconv"

	"muster/internal/job/render"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// maxEnvBytes bounds the file of a template with env = true. The kernel takes little more.
const maxEnvBytes = 1 << 20

// LoadEnv returns env with the variables that the templates with env = true set.
// It reads them from the rendered files, which are the only place where the node keeps them.
func LoadEnv(templates []*pb.Template, env *taskenv.Env, dir allocdir.TaskDir) (*taskenv.Env, error) {
	secrets := map[string]string{}
	for _, spec := range templates {
		if !spec.Env {
			continue
		}
		text, err := dir.ReadFile(env.Expand(spec.Destination), maxEnvBytes)
		if err != nil {
			return nil, wrapError(spec, err)
		}
		variables, err := render.ParseEnv(text)
		if err != nil {
			return nil, wrapError(spec, err)
		}
		maps.Copy(secrets, variables)
	}
	return env.WithSecrets(secrets), nil
}

// writeFile replaces a template's file atomically, and puts it on disk. A file that is mounted
// by itself is overwritten instead, since the mount would go on showing the old one.
func (t *Task) writeFile(spec *pb.Template, text string) error {
	destination := t.Env.Expand(spec.Destination)
	if t.IsMountPoint(destination) {
		if file, err := t.Dir.OpenRegular(destination, os.O_WRONLY); err == nil {
			return errors.Join(t.fill(file, spec, text), file.Sync(), file.Close())
		}
	}

	err := t.Dir.Replace(destination, func(file *os.File) error { return t.fill(file, spec, text) })
	if errors.Is(err, allocdir.ErrIsDir) {
		return errors.New("its destination is a directory; name a file in it")
	}
	return err
}

// fill gives a file its content, owner and mode. The mode comes last, because a change of owner clears the setuid bit.
func (t *Task) fill(file *os.File, spec *pb.Template, text string) error {
	uid, gid := t.Owner()
	if spec.Uid != nil {
		uid = int(*spec.Uid)
	}
	if spec.Gid != nil {
		gid = int(*spec.Gid)
	}
	mode := parseMode(spec.Perms)
	if !t.AllowSetID {
		mode &^= fs.ModeSetuid | fs.ModeSetgid
	}

	_, err := file.WriteString(text)
	if chownErr := file.Chown(uid, gid); errors.Is(chownErr, fs.ErrPermission) {
		err = fmt.Errorf("the agent is not root, so it cannot give the file to %d:%d", uid, gid)
	}
	return errors.Join(err, file.Truncate(int64(len(text))), file.Chmod(mode))
}

// parseMode reads octal permissions, which the job's validation has checked.
func parseMode(perms string) fs.FileMode {
	bits, _ := strconv.ParseUint(perms, 8, 12)
	mode := fs.FileMode(bits).Perm()
	if bits&0o4000 != 0 {
		mode |= fs.ModeSetuid
	}
	if bits&0o2000 != 0 {
		mode |= fs.ModeSetgid
	}
	if bits&0o1000 != 0 {
		mode |= fs.ModeSticky
	}
	return mode
}
