//go:build host

package host

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"muster/internal/testing/rig"
)

const (
	suite    = "trixie"
	packages = "systemd,systemd-sysv,systemd-resolved,udev,dbus,kmod,procps,e2fsprogs,linux-image-cloud-amd64," +
		"docker.io,docker-cli,iptables,nftables,iproute2,busybox-static,jq,xfsprogs,btrfs-progs"
)

// image returns a directory with the files disk, kernel and initrd. It is named
// for all that goes into it, and is built only if the cache does not have it.
var image = sync.OnceValues(func() (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	recipe := []byte(suite + packages)
	for _, name := range []string{"customize", "console", "console.service"} {
		content, err := os.ReadFile(filepath.Join("testdata", name))
		if err != nil {
			return "", err
		}
		recipe = append(recipe, content...)
	}
	dir := filepath.Join(cache, "muster-host", fmt.Sprintf("%.8x", sha256.Sum256(recipe)))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	mirror, err := debianMirror()
	if err != nil {
		return "", err
	}
	return dir, shell(`
		mkdir -p "$(dirname "$1")"
		work=$(mktemp -d "$1.XXXXXX")
		trap 'rm -rf --one-file-system "$work"' EXIT
		chmod 755 "$work"
		mmdebstrap --quiet --variant=minbase --architectures=amd64 --include="$2" "$3" "$work/root" "deb $4 $3 main"
		testdata/customize "$work/root"
		mkdir "$work/image"
		cp "$work"/root/boot/vmlinuz-* "$work/image/kernel"
		cp "$work"/root/boot/initrd.img-* "$work/image/initrd"
		mke2fs -q -t ext4 -d "$work/root" "$work/image/disk" 6G
		mv -T "$work/image" "$1"`, dir, packages, suite, mirror)
})

// debianMirror returns where apt on this machine gets Debian's packages.
func debianMirror() (string, error) {
	out, err := exec.Command("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").Output()
	mirrors := strings.Fields(string(out))
	if err != nil || len(mirrors) == 0 {
		return "", errors.Join(errors.New("apt knows no Debian mirror; add one to its sources, and run apt-get update"), err)
	}
	return mirrors[0], nil
}

// packageDisk returns a file system with muster.deb, which is built from this
// tree, and released.deb, which is built from the last release.
var packageDisk = sync.OnceValues(func() (string, error) {
	return filepath.Join(scratch, "packages"), shell(`
		top=$(git rev-parse --show-toplevel)
		cd "$1"
		git clone --quiet --shared --no-checkout "$top" released
		git -C released checkout --quiet --detach "$2"
		mkdir given
		DIST=$1/dist "$top/packaging/dist.sh" linux/amd64
		mv dist/*.deb given/muster.deb
		DIST=$1/dist released/packaging/dist.sh linux/amd64
		mv dist/*.deb given/released.deb
		mke2fs -q -t ext4 -d given packages 256M`, scratch, rig.LastRelease)
})

// shell runs a script on this machine. If that fails, the error has its output.
func shell(script string, args ...string) error {
	out, err := exec.Command("sh", append([]string{"-euc", script, "sh"}, args...)...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w:\n%s", err, out)
	}
	return nil
}
