package hcl

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"muster/internal/job"
	"muster/pb"
)

// This file reads and writes the settings of Docker's config that are not simply
// the fields of its message.

var containerNamespaceModes = []word{{text: "host", value: "host"}, {text: "private", value: "private"}, {text: "", value: ""}}

var dockerSpellings = map[string]spelling{
	"Docker.pid_mode":    {words: containerNamespaceModes},
	"Docker.uts_mode":    {words: containerNamespaceModes},
	"Docker.userns_mode": {words: containerNamespaceModes},
	"Mount.type": {words: []word{
		{text: "bind", value: pb.Mount_host},
		{text: "bind", value: pb.Mount_task},
		{text: "volume", value: pb.Mount_volume},
		{text: "tmpfs", value: pb.Mount_tmpfs},
	}},
}

// dockerSpecialFields are those that this file reads and writes itself.
var dockerSpecialFields = []string{"auth", "load", "logging", "disable_healthchecks", "dns", "mounts", "ulimits"}

// dockerDNSSettings pairs each field of a container's dns with its setting.
var dockerDNSSettings = []struct{ name, field string }{
	{name: "dns_servers", field: "servers"},
	{name: "dns_search_domains", field: "searches"},
	{name: "dns_options", field: "options"},
}

func (d decoder) decodeDocker(g *pb.Group, t *pb.Task) {
	config := d.message.(*pb.Docker)
	d.read(fieldsExcept(config, dockerSpecialFields...)...)

	if b := d.object("auth"); b != nil {
		config.Auth = &pb.RegistryAuth{}
		b.ignore("email", "registries do not ask for it")
		d.child(b, "auth", config.Auth).readAll()
	}
	// The archive of an image is looked for in the task's local directory.
	if d.readAs("load", "load") && !job.StartsInTaskDir(config.Load) {
		config.Load = "local/" + config.Load
	}
	if b := d.object("logging"); b != nil {
		config.Logging = &pb.Logging{}
		logging := d.child(b, "logging", config.Logging)
		logging.readAs("driver", "type")
		logging.readAll()
	}
	if b := d.object("healthchecks"); b != nil {
		d.from(b).readAs("disable", "disable_healthchecks")
		b.done()
	}

	config.Dns = &pb.Dns{}
	dns := d.child(d.block, "dns", config.Dns)
	for _, setting := range dockerDNSSettings {
		dns.derive(setting.name, setting.field, job.Absent)
		dns.readAs(setting.name, setting.field)
	}

	d.decodePortMap(g, t, config)
	d.decodeMounts(config)
	d.decodeUlimits(config)
	d.raiseMemoryMax("memory_hard_limit", t.Resources)
	d.done()
}

// decodePortMap reads the older way to publish ports, which also sets where each one leads.
func (d decoder) decodePortMap(g *pb.Group, t *pb.Task, config *pb.Docker) {
	for _, e := range d.entries("port_map", cty.String, "a port's number") {
		d.origins[d.path.Field("ports").Index(len(config.Ports))] = e.origin()
		config.Ports = append(config.Ports, e.key)

		port := job.FindPort(g.Ports, t.Name, e.key)
		if port == nil {
			continue // Package job reports it.
		}
		to, err := strconv.ParseUint(e.value.AsString(), 10, 16)
		switch {
		case err != nil || to == 0:
			d.errorf(e.at(), "%s in port_map must be a whole number from 1 to 65535", e.key)
		case port.To != 0 && port.To != uint32(to):
			d.errorf(e.at(), "the port %q already goes to %d; remove one of the two", e.key, port.To)
		default:
			port.To = uint32(to)
		}
	}
}

// decodeUlimits reads entries of the form NAME = "SOFT:HARD", or NAME = "BOTH".
func (d decoder) decodeUlimits(config *pb.Docker) {
	// Package job refuses this number, with a message that also explains the form.
	const malformed = -2

	limits := d.textMap("ulimit", nil)
	for _, name := range slices.Sorted(maps.Keys(limits)) {
		softText, hardText, _ := strings.Cut(limits[name], ":")
		soft, softErr := strconv.ParseInt(softText, 10, 64)
		hard, hardErr := strconv.ParseInt(cmp.Or(hardText, softText), 10, 64)
		if softErr != nil || hardErr != nil {
			soft = malformed
		}
		config.Ulimits = append(config.Ulimits, &pb.Ulimit{Name: name, Soft: soft, Hard: hard})
	}
	d.derive("ulimit", "ulimits", job.Absent)
}

// decodeMounts reads the three ways to ask for a mount: volumes, mount and mounts.
func (d decoder) decodeMounts(config *pb.Docker) {
	volumeDriver, _ := d.text("volume_driver")
	volumes, _ := d.texts("volumes")
	for _, text := range volumes {
		if m := d.parseShortMount(text, volumeDriver); m != nil {
			mount := d.element(d.block, "mounts", m)
			mount.derive("volumes", "source", job.Given)
			mount.derive("volumes", "target", job.Given)
		}
	}
	isVolume := func(m *pb.Mount) bool { return m.Type == pb.Mount_volume }
	if volumeDriver != "" && !slices.ContainsFunc(config.Mounts, isVolume) {
		d.warnf(d.rangeOf("volume_driver"), "volume_driver has no effect: nothing in volumes is a volume's name")
	}

	for _, b := range slices.Concat(d.objects("mount"), d.objects("mounts")) {
		m := &pb.Mount{}
		d.element(b, "mounts", m).decodeMount(m)
	}
}

// parseShortMount reads SOURCE:TARGET[:OPTIONS]. It returns nil if text is not of that form.
func (b *block) parseShortMount(text, volumeDriver string) *pb.Mount {
	parts := strings.Split(text, ":")
	if len(parts) < 2 || len(parts) > 3 {
		b.errorf(b.rangeOf("volumes"), `%q in volumes must be SOURCE:TARGET or SOURCE:TARGET:ro, such as "local/conf:/etc/app"`, text)
		return nil
	}

	m := &pb.Mount{Source: parts[0], Target: parts[1]}
	isVolume := volumeDriver != "" && !strings.Contains(m.Source, "/") && !job.StartsInTaskDir(m.Source)
	if isVolume {
		m.Type = pb.Mount_volume
		m.Driver = volumeDriver
	} else {
		m.Type = pb.Mount_host
		m.Create = true
	}

	for option := range strings.SplitSeq(strings.Join(parts[2:], ""), ",") {
		isLabel := option == "z" || option == "Z"
		propagation := pb.Mount_Propagation(pb.Mount_Propagation_value[option])
		switch {
		case option == "" || option == "rw":
		case option == "ro":
			m.Readonly = true
		case !isVolume && isLabel:
			m.SelinuxLabel = option
		case !isVolume && propagation != pb.Mount_no_propagation:
			m.Propagation = propagation
		case isVolume && option == "nocopy":
			m.NoCopy = true
		default:
			b.errorf(b.rangeOf("volumes"), "%q in volumes has the option %q; the usual ones are ro and rw", text, option)
		}
	}
	return m
}

func (d decoder) decodeMount(m *pb.Mount) {
	d.read("type", "source", "target", "readonly")

	const otherType = "it is for another type of mount"
	bind, volume, tmpfs := d.object("bind_options"), d.object("volume_options"), d.object("tmpfs_options")
	// options returns a decoder for the block of the mount's own type, which may be absent.
	options := func(b *block) decoder {
		return d.from(cmp.Or(b, d.newChild(d.kind, d.at, &hclsyntax.Body{})))
	}

	var own decoder
	switch m.Type {
	case pb.Mount_host:
		ignoreBlocks(otherType, volume, tmpfs)
		own = options(bind)
		own.read("propagation")
	case pb.Mount_tmpfs:
		ignoreBlocks(otherType, bind, volume)
		own = options(tmpfs)
		own.read("size", "mode")
	default:
		ignoreBlocks(otherType, bind, tmpfs)
		own = options(volume)
		own.read("no_copy", "labels")
		if b := own.object("driver_config"); b != nil {
			d.from(b).readAs("name", "driver")
			m.DriverOptions = b.textMap("options", nil)
			b.done()
		}
	}
	own.done()
	d.done()
}

func (e encoder) encodeDocker() {
	config := e.message.(*pb.Docker)
	plain := fieldsExcept(config, dockerSpecialFields...)
	e.writeSettings(plain)
	if config.Load != "" {
		e.text("load", relativeToLocal(config.Load))
	}
	if config.Dns != nil {
		for _, setting := range dockerDNSSettings {
			e.child("dns", config.Dns).writeAs(setting.name, setting.field)
		}
	}
	e.encodeMounts(config)

	e.writeBlocks(append(plain, "auth", "logging"))
	e.optionalBlock("healthchecks", func() { e.writeAs("disable", "disable_healthchecks") })
	limits := map[string]string{}
	for _, u := range config.Ulimits {
		limits[u.Name] = fmt.Sprintf("%d:%d", u.Soft, u.Hard)
	}
	e.table("ulimit", e.path.Field("ulimits"), limits)
}

// relativeToLocal returns a task path as seen from the task's local directory.
func relativeToLocal(path string) string {
	if rest, ok := strings.CutPrefix(path, "local/"); ok {
		return rest
	}
	return "../" + path
}

// encodeMounts writes the mounts in their order. Only the short form can ask for a
// missing source to be created, and those mounts are read first.
func (e encoder) encodeMounts(config *pb.Docker) {
	short := 0
	for i, m := range config.Mounts {
		if m.Create {
			short = i + 1
		}
	}

	var volumes []string
	var volumeDriver string
	for _, m := range config.Mounts[:short] {
		volumes = append(volumes, formatShortMount(m))
		volumeDriver = cmp.Or(volumeDriver, m.Driver)
	}
	if volumeDriver != "" {
		e.text("volume_driver", volumeDriver)
	}
	if short > 0 {
		e.list("volumes", volumes)
	}

	for i := short; i < len(config.Mounts); i++ {
		m := config.Mounts[i]
		e.block("mount", func() { e.element("mounts", i, m).encodeMount(m) })
	}
}

// mountSource returns a source that cannot be taken for that of another type of mount.
func mountSource(m *pb.Mount) string {
	if m.Type == pb.Mount_task {
		return "./" + m.Source
	}
	return m.Source
}

func formatShortMount(m *pb.Mount) string {
	var options []string
	if m.Readonly {
		options = append(options, "ro")
	}
	if m.SelinuxLabel != "" {
		options = append(options, m.SelinuxLabel)
	}
	if m.Propagation != pb.Mount_no_propagation {
		options = append(options, m.Propagation.String())
	}
	if m.NoCopy {
		options = append(options, "nocopy")
	}

	text := mountSource(m) + ":" + m.Target
	if len(options) > 0 {
		text += ":" + strings.Join(options, ",")
	}
	return text
}

func (e encoder) encodeMount(m *pb.Mount) {
	e.write("type")
	if m.Source != "" {
		e.text("source", mountSource(m))
	}
	e.write("target", "readonly")

	e.optionalBlock("bind_options", func() { e.write("propagation") })
	e.optionalBlock("tmpfs_options", func() { e.write("size", "mode") })
	e.optionalBlock("volume_options", func() {
		e.write("no_copy", "labels")
		e.optionalBlock("driver_config", func() {
			e.writeAs("name", "driver")
			e.writeAs("options", "driver_options")
		})
	})
}
