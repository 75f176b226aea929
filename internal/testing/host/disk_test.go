//go:build host

package host

import (
	"testing"

	"muster/internal/testing/expect"
)

// The end-to-end tests fill tmpfs and ext4. These file systems refuse more when they are full.
func TestAFullDisk(t *testing.T) {
	for _, filesystem := range []string{"xfs", "btrfs"} {
		t.Run(filesystem, func(t *testing.T) { testAFullDisk(t, filesystem) })
	}
}

// writerMemory is more than the disk holds. With less, the kernel may kill a
// writer whose limit is filled by pages that wait for a slow disk.
const writerMemory = "resources {\nmemory = 1024\n}"

func testAFullDisk(t *testing.T, filesystem string) {
	m := boot(t)
	m.run(t, "truncate -s 700M /disk; mkfs."+filesystem+" -q /disk; mkdir -m 700 /var/lib/muster; mount -o loop /disk /var/lib/muster")
	m.install(t, currentPackage, "")
	m.submit(t, job{name: "bystander", driver: "raw_exec", script: "exec sleep 7777"})
	bystander := m.run(t, "pgrep -fx 'sleep 7777'")
	const neverCrashed = "! journalctl --unit muster | grep 'Scheduled restart'"

	t.Run("a runaway is stopped", func(t *testing.T) {
		m.run(t, "muster run --detach "+m.file(t, job{
			name:   "runaway",
			driver: "raw_exec",
			script: "while :; do cat /dev/zero >>$NOMAD_TASK_DIR/hoard; done 2>/dev/null",
			group:  "reschedule {\nattempts = 0\nunlimited = false\n}",
			task:   writerMemory,
		}))
		m.await(t, `muster why runaway | grep "disk was nearly full"`)
		m.run(t, "muster stop runaway")
		m.await(t, "! muster node list | grep disk")
		m.run(t, neverCrashed)
	})

	// The node removes nothing outside an alloc's directories, so this task is not stopped.
	m.submit(t, job{
		name:   "hog",
		driver: "raw_exec",
		script: "while :; do cat /dev/zero >>/var/lib/muster/hoard; echo >>/run/full; done 2>/dev/null",
		task:   writerMemory,
	})
	m.await(t, `[ "$(wc -l </run/full)" -gt 3 ]`)

	t.Run("etcd logs on until it refuses what can wait", func(t *testing.T) {
		said := m.await(t, `for i in $(seq 40); do
			muster var put "large/$((i % 4))" "value=$(head -c 36000 /dev/urandom | base64 -w0)" 2>&1 >/dev/null || exit 0
		done; exit 1`)
		expect.Contains(t, said, "the disk of the leader's data directory is full")
		m.run(t, neverCrashed)
	})

	t.Run("the agent starts and takes a stop", func(t *testing.T) {
		for _, end := range []string{"systemctl stop muster", "systemctl kill --kill-whom main -s KILL muster; systemctl stop muster"} {
			m.run(t, end+"; sleep 2; systemctl start muster")
			m.await(t, "muster status hog")
			m.run(t, neverCrashed)
		}
		m.run(t, "muster stop hog")
		m.run(t, "pgrep -fx 'sleep 7777' | grep -x "+bystander)
	})

	t.Run("all goes on when there is room", func(t *testing.T) {
		m.run(t, "rm /var/lib/muster/hoard")
		m.await(t, "muster var put after value=1")
		m.await(t, "! muster node list | grep disk")
		m.submit(t, job{name: "after", driver: "raw_exec", script: "true", job: `type = "batch"`})
		m.run(t, neverCrashed)
	})
}
