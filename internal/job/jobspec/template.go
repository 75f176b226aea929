package jobspec

import (
	"errors"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"muster/internal/job/render"
	"muster/pb"
)

var permissions = regexp.MustCompile(`^0?[0-7]{3}$|^[0-7]{4}$`)

func (b *block) templates(t *pb.Task) {
	for _, child := range b.atMost(maxInputs, b.all("template")) {
		template := child.template()
		if slices.ContainsFunc(t.Templates, func(other *pb.Template) bool { return other.Destination == template.Destination }) {
			b.fail(child.where("destination"), "another template of the task is written to %s; give this one its own destination", template.Destination)
		}
		t.Templates = append(t.Templates, template)
	}
}

func (b *block) template() *pb.Template {
	t := &pb.Template{Perms: "0644", ChangeMode: pb.Template_restart, Splay: seconds(5)}
	b.require("destination")
	if b.text("destination", &t.Destination) {
		t.Destination = b.filePath("destination", t.Destination)
	}
	b.text("left_delimiter", &t.LeftDelimiter)
	b.text("right_delimiter", &t.RightDelimiter)
	b.text("data", &t.Data)
	switch b.text("source", &t.Source); {
	case t.Source == "":
		if b.require("data"); t.Data != "" {
			b.checkTemplate(t)
		}
	case t.Data != "":
		b.fail(b.where("source"), "give either data or source")
	case path.IsAbs(t.Source) && !ownDirectory.MatchString(t.Source):
		b.fail(b.where("source"), `a template cannot read the host's files; fetch it with an artifact, or write data = file("PATH") to send it with the job`)
	default:
		t.Source = b.filePath("source", t.Source)
	}

	b.boolean("env", &t.Env)
	b.boolean("error_on_missing_key", &t.ErrorOnMissingKey)
	b.boolean("once", &t.Once)
	if b.text("perms", &t.Perms); !permissions.MatchString(t.Perms) {
		b.fail(b.where("perms"), `perms must be octal digits, such as "0644"`)
	}
	t.Uid, t.Gid = b.owner("uid"), b.owner("gid")
	b.noEffect("vault_grace", "Muster does not have Vault")
	b.onChange(t)
	b.done()
	return t
}

func (b *block) owner(setting string) *uint32 {
	if b.equals(setting, -1) || !b.has(setting) {
		return nil
	}
	id := new(uint32)
	b.number(setting, id, 0, 1<<32-2)
	return id
}

func (b *block) onChange(t *pb.Template) {
	choice(b, "change_mode", &t.ChangeMode, named[pb.Template_ChangeMode](pb.Template_ChangeMode_value))
	b.duration("splay", &t.Splay, 0)
	if t.ChangeMode == pb.Template_signal {
		b.require("change_signal")
		b.signal("change_signal", &t.ChangeSignal)
	} else {
		b.noEffect("change_signal", `change_mode is not "signal"`)
	}

	switch script := b.one("change_script"); {
	case t.ChangeMode != pb.Template_script:
		noEffect(`change_mode is not "script"`, script)
	case script == nil:
		b.fail(b.where("change_mode"), `the template needs the script to run; add: change_script { command = "..." }`)
	default:
		t.ChangeScript = &pb.ChangeScript{Timeout: seconds(5)}
		script.require("command")
		script.text("command", &t.ChangeScript.Command)
		script.texts("args", &t.ChangeScript.Args)
		script.duration("timeout", &t.ChangeScript.Timeout, time.Millisecond)
		script.boolean("fail_on_error", &t.ChangeScript.FailOnError)
		script.done()
	}

	if wait := b.one("wait"); wait != nil {
		t.WaitMin, t.WaitMax = seconds(5), seconds(4*60)
		wait.duration("min", &t.WaitMin, 0)
		wait.duration("max", &t.WaitMax, 0)
		if wait.done(); t.WaitMax.AsDuration() < t.WaitMin.AsDuration() {
			b.fail(wait.where("max"), "max must be at least min")
		}
	}
}

// checkTemplate reports a fault in the data, on its own line of the file if it is a heredoc.
func (b *block) checkTemplate(t *pb.Template) {
	fault, ok := errors.AsType[*render.Error](render.Check(t.Data, t.LeftDelimiter, t.RightDelimiter))
	if !ok {
		return
	}
	at, text := b.body.Attributes["data"].SrcRange, b.source.Text
	lines := strings.SplitAfter(text[at.Start.Byte:at.End.Byte], "\n")
	if fault.Line == 0 || fault.Line >= len(lines) || !strings.Contains(lines[0], "<<") {
		b.fail(at, "in the template: %v", fault)
		return
	}
	at.Start.Line, at.Start.Byte = at.Start.Line+fault.Line, at.Start.Byte+len(strings.Join(lines[:fault.Line], ""))
	b.fail(at, "in the template: %s", fault.Cause)
}
