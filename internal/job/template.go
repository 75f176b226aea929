package job

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"muster/internal/job/render"
	"muster/pb"
)

func (s scope) completeTemplates(t *pb.Task) {
	for i, template := range t.Templates {
		inner := s.element("templates", i, template)
		inner.completeTemplate(template)

		same := func(other *pb.Template) bool { return other.Destination == template.Destination }
		if slices.ContainsFunc(t.Templates[:i], same) {
			inner.errorf("destination", "another template of the task is written to %s; give this one its own destination",
				template.Destination)
		}
	}
}

func (s scope) completeTemplate(t *pb.Template) {
	if s.require("destination") {
		t.Destination = s.filePath("destination", t.Destination)
	}

	switch {
	case t.Source == "":
		s.require("data")
		s.checkTemplateData(t)
	case t.Data != "":
		s.errorf("source", "give either data or source")
	case path.IsAbs(t.Source) && !StartsInTaskDir(t.Source):
		s.errorf("source", `a template cannot read the host's files; fetch it with an artifact, `+
			`or write data = file("PATH") to send it with the job`)
	default:
		t.Source = s.filePath("source", t.Source)
	}

	setDefault(s, "perms", &t.Perms, "0644")
	if len(t.Perms) < 3 || len(t.Perms) > 4 || strings.Trim(t.Perms, "01234567") != "" {
		s.errorf("perms", `perms must be octal digits, such as "0644"`)
	}
	s.completeChangeMode(t)
	s.completeWait(t)
}

func (s scope) checkTemplateData(t *pb.Template) {
	if t.Data == "" {
		return
	}
	if fault, ok := errors.AsType[*render.Error](render.Check(t.Data, t.LeftDelimiter, t.RightDelimiter)); ok {
		s.report.addError(Problem{Path: s.pathOf("data"), Message: fmt.Sprintf("in the template: %v", fault), Cause: fault})
	}
}

// completeChangeMode decides what is done to a running task when the template's result changes.
func (s scope) completeChangeMode(t *pb.Template) {
	t.ChangeMode = cmp.Or(t.ChangeMode, pb.Template_restart)
	defaultDuration(&t.Splay, 5*time.Second)

	if s.hasEffect("change_signal") && s.require("change_signal") {
		t.ChangeSignal = s.signal("change_signal", t.ChangeSignal)
	}

	if !s.hasEffect("change_script") {
		return
	}
	if t.ChangeScript == nil {
		s.errorf("change_mode", `the template needs the script to run; add: change_script { command = "..." }`)
		return
	}
	s.child("change_script", t.ChangeScript).require("command")
	defaultDuration(&t.ChangeScript.Timeout, 5*time.Second)
}

// completeWait gives a template that mentions either of its waits both of them.
func (s scope) completeWait(t *pb.Template) {
	if !s.isMentioned("wait_min") && !s.isMentioned("wait_max") {
		return
	}
	defaultDuration(&t.WaitMin, 5*time.Second)
	defaultDuration(&t.WaitMax, 4*time.Minute)
	if t.WaitMax.AsDuration() < t.WaitMin.AsDuration() {
		s.errorf("wait_max", "%s must be at least %s", s.name("wait_max"), s.name("wait_min"))
	}
}
