// Package host tests the Debian package on an emulated Debian 13, which has its
// own kernel, systemd, cgroup v2 and Docker, and no network. It holds what only
// such a host can show. The tests are behind the build tag "host": `task host`
// runs all, and `task host -- -run Reboot` picks some by name.
//
// A test calls boot for a fresh machine, and then types commands into it. A boot
// takes about a minute, so checks that can share a machine are subtests of one test.
//
// The tests need root, and Debian's qemu-system-x86, mmdebstrap and e2fsprogs. The
// first run builds a disk image from the mirror that apt uses here, and keeps it
// under muster-host in the user's cache directory.
package host
