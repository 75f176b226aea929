package jobspec

import (
	"cmp"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file reads where a group keeps files: its disk, its volumes, and paths in its tasks' directories.

// ownDirectory matches the name of one of a task's directories at the start of a path.
var ownDirectory = regexp.MustCompile(`^/*\$\{(?:NOMAD|MUSTER)_(TASK|SECRETS|ALLOC)_DIR\}`)

// taskPath returns a path as the spec has it. An absolute one starts at the task's directory too.
func (b *block) taskPath(setting, typed string) string {
	text := typed
	if m := ownDirectory.FindStringSubmatch(text); m != nil {
		text = map[string]string{"TASK": "local", "SECRETS": "secrets", "ALLOC": "../alloc"}[m[1]] + text[len(m[0]):]
	}
	switch text = path.Clean(strings.TrimLeft(text, "/")); {
	case text == "../alloc" || strings.HasPrefix(text, "../alloc/"):
		return text[len("../"):]
	case text == ".." || strings.HasPrefix(text, "../"):
		b.fail(b.where(setting), `%q leaves the task's directory; use a path such as "local/NAME", or "${NOMAD_ALLOC_DIR}/NAME" for what the group shares`, typed)
	}
	return text
}

// filePath is taskPath for what must be a file.
func (b *block) filePath(setting, typed string) string {
	text := b.taskPath(setting, typed)
	if slices.Contains([]string{".", "local", "secrets", "alloc", "tmp"}, text) {
		b.fail(b.where(setting), `%s must name a file, such as "local/app.conf", and %q is a directory`, setting, typed)
	}
	return text
}

func (b *block) storage(g *pb.Group) {
	if disk := b.one("ephemeral_disk"); disk != nil {
		d, migrate := &pb.EphemeralDisk{}, false
		disk.number("size", &d.Size, 0, 1<<31)
		disk.boolean("sticky", &d.Sticky)
		if disk.boolean("migrate", &migrate); migrate {
			b.warn(disk.where("migrate"), "migrate copies nothing between nodes: the disk is sticky, and an alloc that has to move starts with an empty one")
		}
		if d.Sticky = d.Sticky || migrate; d.Sticky || d.Size > 0 {
			g.EphemeralDisk = d
		}
		disk.done()
	}
	for _, child := range b.named(b.labelled("volume"), maxMounts) {
		g.Volumes = append(g.Volumes, child.volume())
	}
}

func (b *block) volume() *pb.Volume {
	v, before := &pb.Volume{Name: b.label}, len(b.errors)
	if choice(b, "type", new(bool), map[string]bool{"host": true}); len(b.errors) > before {
		return v // its other settings are those of another type
	}
	b.require("source")
	b.text("source", &v.Source)
	b.resolvedHere("source", v.Source)
	b.boolean("read_only", &v.ReadOnly)
	readerOnly := false
	choice(b, "access_mode", &readerOnly, map[string]bool{"single-node-reader-only": true, "single-node-writer": false, "single-node-multi-writer": false})
	choice(b, "attachment_mode", new(bool), map[string]bool{"file-system": true})
	v.ReadOnly = v.ReadOnly || readerOnly
	b.noEffect("sticky", "a group that writes to a host volume stays on its node anyway")
	b.onlyFalse("per_alloc", "give each copy a group of its own, with a dynamic block")
	b.done()
	return v
}

// onlyFalse takes a switch that Muster lacks, as long as it is off.
func (b *block) onlyFalse(name, instead string) {
	var on bool
	if b.boolean(name, &on); on {
		b.fail(b.where(name), "Muster does not have %s; %s", name, instead)
	}
}

func (b *block) volumeMounts(g *pb.Group, t *pb.Task) {
	volumes := map[string]*pb.Volume{}
	for _, v := range g.Volumes {
		volumes[v.Name] = v
	}
	for _, child := range b.atMost(maxMounts, b.all("volume_mount")) {
		m := &pb.VolumeMount{}
		child.require("volume")
		child.require("destination")
		if child.text("volume", &m.Volume) && volumes[m.Volume] == nil {
			b.fail(child.where("volume"), "the group has no volume %q%s", m.Volume,
				textfmt.Suggest(m.Volume, slices.Sorted(maps.Keys(volumes)), `; add it to the group: volume "NAME" { source = "..." }`))
		}
		if child.text("destination", &m.Destination) {
			inTask := child.taskPath("destination", m.Destination)
			if inTask == "." {
				b.fail(child.where("destination"), "destination must be a directory such as \"/data\"")
			} else if ownDirectory.MatchString(m.Destination) || !unresolved(m.Destination) {
				m.Destination = "/" + inTask
			}
		}
		child.boolean("read_only", &m.ReadOnly)
		m.ReadOnly = m.ReadOnly || volumes[m.Volume].GetReadOnly()
		choice(child, "propagation_mode", &m.PropagationMode, map[string]pb.Mount_Propagation{
			"private": pb.Mount_no_propagation, "host-to-task": pb.Mount_rslave, "bidirectional": pb.Mount_rshared,
		})
		if child.done(); t.GetRawExec() != nil {
			b.fail(child.at, "raw_exec cannot mount a volume; use exec or docker, or the volume's path on the host")
		}
		t.VolumeMounts = append(t.VolumeMounts, m)
	}
}

// bindSource sets where a bind mount comes from: the host, or the task's directory.
func (b *block) bindSource(setting, source string, m *pb.Mount) {
	switch onHost := path.IsAbs(source) || strings.HasPrefix(source, "${"); {
	case source == "":
		b.fail(b.where(setting), "a bind mount needs a source")
	case onHost && !ownDirectory.MatchString(source):
		m.Type, m.Source = pb.Mount_host, source
	default:
		m.Type, m.Source = pb.Mount_task, b.taskPath(setting, source)
	}
}

func (b *block) mountTarget(setting, target string) {
	if !path.IsAbs(target) && !strings.HasPrefix(target, "${") || path.Clean(target) == "/" {
		b.fail(b.where(setting), `%q cannot be mounted on; give an absolute path in the container, such as "/data"`, target)
	}
}

var propagations = named[pb.Mount_Propagation](pb.Mount_Propagation_value)

// mounts reads the three ways in which a container's config can ask for one.
func (b *block) mounts() (mounts []*pb.Mount) {
	var driver string
	var short []string
	b.text("volume_driver", &driver)
	b.texts("volumes", &short)
	for _, text := range short {
		mounts = append(mounts, b.shortMount(text, driver))
	}
	if driver != "" && !slices.ContainsFunc(mounts, func(m *pb.Mount) bool { return m.Type == pb.Mount_volume }) {
		b.warn(b.where("volume_driver"), "volume_driver has no effect: nothing in volumes is a volume's name")
	}
	for _, child := range slices.Concat(b.objects("mount"), b.objects("mounts")) {
		mounts = append(mounts, child.mount())
	}
	if len(mounts) > maxMounts {
		b.fail(b.at, "the task has more than %d mounts, which is the limit", maxMounts)
	}
	return mounts
}

// shortMount reads SOURCE:TARGET[:OPTIONS].
func (b *block) shortMount(text, driver string) *pb.Mount {
	m, parts := &pb.Mount{}, strings.Split(text, ":")
	if len(parts) < 2 || len(parts) > 3 {
		b.fail(b.where("volumes"), `%q in volumes must be SOURCE:TARGET or SOURCE:TARGET:ro, such as "local/conf:/etc/app"`, text)
		return m
	}
	if driver != "" && !strings.Contains(parts[0], "/") && !ownDirectory.MatchString(parts[0]) {
		m.Type, m.Source, m.Driver = pb.Mount_volume, parts[0], driver
	} else {
		b.bindSource("volumes", parts[0], m)
		m.Create = true
	}
	m.Target = parts[1]
	b.mountTarget("volumes", m.Target)
	for option := range strings.SplitSeq(strings.Join(parts[2:], ""), ",") {
		switch {
		case option == "" || option == "rw":
		case option == "ro":
			m.Readonly = true
		case m.Create && (option == "z" || option == "Z"):
			m.SelinuxLabel = option
		case m.Create && propagations[option] != 0:
			m.Propagation = propagations[option]
		case !m.Create && option == "nocopy":
			m.NoCopy = true
		default:
			b.fail(b.where("volumes"), "%q in volumes has the option %q; the usual ones are ro and rw", text, option)
		}
	}
	return m
}

func (b *block) mount() *pb.Mount {
	m := &pb.Mount{Type: pb.Mount_volume}
	choice(b, "type", &m.Type, map[string]pb.Mount_Type{"bind": pb.Mount_host, "volume": pb.Mount_volume, "tmpfs": pb.Mount_tmpfs})
	b.text("source", &m.Source)
	b.require("target")
	if b.text("target", &m.Target) {
		b.mountTarget("target", m.Target)
	}
	b.boolean("readonly", &m.Readonly)

	options := map[pb.Mount_Type]*block{
		pb.Mount_host: b.object("bind_options"), pb.Mount_volume: b.object("volume_options"), pb.Mount_tmpfs: b.object("tmpfs_options"),
	}
	own := cmp.Or(options[m.Type], b.absent())
	delete(options, m.Type)
	noEffect("it is for another type of mount", slices.Collect(maps.Values(options))...)
	switch m.Type {
	case pb.Mount_host:
		b.bindSource("source", m.Source, m)
		choice(own, "propagation", &m.Propagation, propagations)
	case pb.Mount_volume:
		if strings.Contains(m.Source, "/") {
			b.fail(b.where("source"), `%q cannot be a volume's name; for a path, add type = "bind"`, m.Source)
		}
		own.boolean("no_copy", &m.NoCopy)
		m.Labels = own.textMap("labels", nil)
		if driver := own.object("driver_config"); driver != nil {
			driver.text("name", &m.Driver)
			m.DriverOptions = driver.textMap("options", nil)
			driver.done()
		}
	default:
		if m.Source != "" {
			b.fail(b.where("source"), "a tmpfs has no source; remove this")
		}
		own.bytes("size", &m.Size)
		own.number("mode", &m.Mode, 0, 0o7777)
	}
	own.done()
	b.done()
	return m
}
