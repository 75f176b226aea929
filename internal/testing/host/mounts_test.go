//go:build host

package host

import (
	"testing"

	"muster/internal/testing/expect"
)

func TestMounts(t *testing.T) {
	m := boot(t)
	m.run(t, `
		for disk in data out efi; do truncate -s 600M /root/$disk.img; mkfs.ext4 -q /root/$disk.img; done
		mkdir -m 777 /srv/out /var/lib/muster /efi /broken
		mount /root/data.img /var/lib/muster
		cat >>/etc/fstab <<-END
			/root/out.img /srv/out ext4 noauto,loop 0 0
			/root/efi.img /efi ext4 noauto,loop,x-systemd.automount 0 0
			/dev/absent /broken ext4 noauto,x-systemd.automount 0 0
		END
		systemctl daemon-reload
		systemctl start efi.automount broken.automount`)
	m.install(t, currentPackage, `host_volume = ["out=/srv/out"]`)

	t.Run("exec beside idle automounts", func(t *testing.T) {
		m.submit(t, job{name: "list", driver: "exec", job: `type = "batch"`, script: "ls /* >/dev/null; true"})
		m.run(t, "! systemctl is-active efi.mount")
	})

	t.Run("a volume that is mounted late", func(t *testing.T) {
		for _, driver := range drivers {
			j := withOutVolume(job{name: jobName("late", driver), driver: driver, script: "touch /srv/out/$NOMAD_JOB_NAME; exec sleep 7004"})
			output, _ := m.try(t, "muster run "+m.file(t, j))
			expect.Contains(t, output, "waiting for the host volume out")
		}
		m.run(t, `[ -z "$(ls -A /srv/out)" ]; mount /root/out.img /mnt; chmod 777 /mnt; umount /mnt; mount /srv/out`)
		for _, driver := range drivers {
			m.await(t, "ls /srv/out/"+jobName("late", driver))
		}
	})

	t.Run("a volume on an automount", func(t *testing.T) {
		m.run(t, `sed -i 's,out=/srv/out,&"\, "efi=/efi,' /etc/muster/muster.hcl; systemctl restart muster`)
		m.awaitNode(t)
		m.run(t, "systemctl stop efi.mount")
		m.submit(t, job{
			name: "auto", driver: "exec", job: `type = "batch"`, script: "ls -d /data/lost+found",
			group: "volume \"efi\" {\ntype = \"host\"\nsource = \"efi\"\n}", task: "volume_mount {\nvolume = \"efi\"\ndestination = \"/data\"\n}",
		})
	})

	t.Run("a data directory that is mounted late", func(t *testing.T) {
		m.reboot(t)
		m.await(t, "journalctl --boot --unit muster | grep 'nothing is mounted on /var/lib/muster'")
		m.run(t, `[ -z "$(ls -A /var/lib/muster)" ]; mount /root/data.img /var/lib/muster`)
		m.awaitNode(t)
		for _, driver := range drivers {
			m.await(t, "muster status "+jobName("late", driver)+" | grep 'nothing is mounted on /srv/out'")
		}
		m.run(t, `[ -z "$(ls -A /srv/out)" ]; mount /srv/out`)
		m.await(t, "[ $(pgrep -cfx 'sleep 7004') = 3 ]")
	})
}
