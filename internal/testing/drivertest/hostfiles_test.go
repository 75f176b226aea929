package drivertest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// startWithOwnEtc starts a cluster of one, whose agent sees the directory that this returns as /etc.
func startWithOwnEtc(t *testing.T, flags ...string) (c *rig.Cluster, etc string) {
	t.Helper()
	needRoot(t)
	etc = rig.TempDir(t)
	expect.NoError(t, os.WriteFile(filepath.Join(etc, "passwd"), []byte("root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n"), 0o644))
	const script = "#!/bin/sh\nexec unshare --mount --propagation slave sh -c 'mount --bind %s /etc && exec \"$@\"' sh %s \"$@\"\n"
	wrapper := rig.File(t, "muster", fmt.Sprintf(script, etc, rig.Binary(t)))
	expect.NoError(t, os.Chmod(wrapper, 0o755))

	c = rig.Empty(t)
	n := c.Next(flags...)
	n.Program = wrapper
	n.Start()
	return c, etc
}

func TestExecKeepsItsResolverWhenTheHostReplacesItsOwn(t *testing.T) {
	t.Parallel()
	for name, target := range map[string]string{"a file": "resolv.conf", "a link": "resolver/stub.conf"} {
		parallel(t, name, func(t *testing.T) {
			c, etc := startWithOwnEtc(t)
			replace := func(name, content string) {
				path := filepath.Join(etc, name)
				expect.NoError(t, errors.Join(os.WriteFile(path+".new", []byte(content), 0o644), os.Rename(path+".new", path)))
			}
			expect.NoError(t, os.Mkdir(filepath.Join(etc, "resolver"), 0o755))
			replace(target, "nameserver 127.0.0.2\nsearch host.test\n")
			if target != "resolv.conf" {
				expect.NoError(t, os.Symlink(target, filepath.Join(etc, "resolv.conf")))
			}

			j := runService(t, c, "network {\ndns {\nservers = [\"127.0.0.9\"]\n}\n}", task{driver: exec, script: idleScript})
			want := map[string]string{"cat /etc/resolv.conf": "nameserver 127.0.0.9\nsearch host.test\n", "cat /etc/passwd": "nobody"}
			j.expectOutputs(want)
			for _, replaced := range []string{target, "resolv.conf"} {
				replace(replaced, "nameserver 127.0.0.3\n")
				j.expectOutputs(want)
			}
		})
	}
}
