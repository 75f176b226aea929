package hcl

import (
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/pb"
)

// configSyntax reads and writes the config block of one driver.
type configSyntax struct {
	decode func(d decoder, g *pb.Group, t *pb.Task)
	encode func(e encoder)
}

// configSyntaxOf returns the syntax of a driver's config block. By default the block
// has one setting, or one inner block, for each field of the driver's message.
func configSyntaxOf(driver string) configSyntax {
	if driver == "docker" {
		return configSyntax{decode: decoder.decodeDocker, encode: encoder.encodeDocker}
	}
	return configSyntax{
		decode: func(d decoder, _ *pb.Group, _ *pb.Task) { d.readAll() },
		encode: encoder.writeAll,
	}
}

// decodeDriver reads a task's driver and its config.
func (d decoder) decodeDriver(g *pb.Group, t *pb.Task) {
	fields := pb.DriverFields().Fields()
	names := make([]string, fields.Len())
	for i := range names {
		names[i] = string(fields.Get(i).Name())
	}
	driver, known := d.oneOf("driver", names...)
	b := d.optional("config")
	if !known || b == nil {
		d.record("driver", "driver", false)
		// If config is written as a setting, done says so.
		if known && !d.has("config") {
			d.errorf(d.at, `the task needs a config block, such as: config { command = "/bin/date" }`)
		}
		return
	}

	config := t.ProtoReflect().Mutable(fields.ByName(protoreflect.Name(driver))).Message().Interface()
	configSyntaxOf(driver).decode(d.child(b, driver, config), g, t)
}

// encodeConfig writes the config block of a task.
func (e encoder) encodeConfig(t *pb.Task) {
	if config := t.DriverConfig(); config != nil {
		driver := t.DriverName()
		e.block("config", func() { configSyntaxOf(driver).encode(e.child(driver, config)) })
	}
}
