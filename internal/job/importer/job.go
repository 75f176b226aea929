package importer

import (
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/hashicorp/hcl/v2/hclsyntax"

	"muster/internal/base/textfmt"
)

// A job is what every format is read into. Its text is literal.
type job struct {
	name     string
	comments []string

	// With neither of these, the job runs only by hand.
	periodic *periodic
	parent   string

	labels    map[string]string // that a node must have
	everyNode bool
	count     int // of nodes, unless everyNode; 0 means 1
	meta      map[string]string
	retries   int
	timeout   time.Duration

	argv    []string
	env     map[string]string
	workDir string
	user    string // empty is the agent's
}

type periodic struct {
	cron, zone          string
	disabled, noOverlap bool
	startsAt, expiresAt time.Time
}

// forever is an interval in which attempts do not come back.
const forever = "8760h"

func write(j *job) *writer {
	w := &writer{}
	for _, text := range j.comments {
		w.comment(text)
	}
	w.block("job "+w.quote(j.name), func() {
		if j.everyNode {
			w.set("type", "sysbatch")
		} else {
			w.set("type", "batch")
		}
		j.writeTrigger(w)
		j.writeConstraints(w)
		w.table("meta", j.meta)
		w.block(`group "main"`, func() {
			if j.count > 1 {
				w.raw("count", strconv.Itoa(j.count))
			}
			if j.timeout > 0 {
				w.set("max_run_duration", textfmt.Duration(j.timeout))
			}
			j.writeRetries(w)
			j.writeTask(w)
		})
	})
	return w
}

func (j *job) writeTrigger(w *writer) {
	switch {
	case j.periodic != nil:
		w.block("periodic", func() { j.periodic.write(w) })
	case j.parent != "":
		w.block("after", func() {
			w.list("jobs", []string{j.parent})
			w.set("on", "success")
		})
	default:
		w.line("\nparameterized {}")
	}
}

func (p *periodic) write(w *writer) {
	w.list("crons", []string{p.cron})
	if p.zone != "" {
		w.set("time_zone", p.zone)
	}
	if p.disabled {
		w.raw("enabled", "false")
	}
	if p.noOverlap {
		w.set("overlap", "skip")
	}
	w.set("catch_up", "none") // neither cron nor Dkron makes up for a missed time
	if !p.startsAt.IsZero() {
		w.set("starts_at", p.startsAt.Format(time.RFC3339))
	}
	if !p.expiresAt.IsZero() {
		w.set("expires_at", p.expiresAt.Format(time.RFC3339))
	}
}

func (j *job) writeConstraints(w *writer) {
	for _, key := range slices.Sorted(maps.Keys(j.labels)) {
		w.block("constraint", func() {
			if ref := "${meta." + key + "}"; hclsyntax.ValidIdentifier(key) {
				w.raw("attribute", `"`+ref+`"`)
			} else {
				w.set("attribute", ref) // HCL would not parse it, but the same text arrives
			}
			w.set("value", j.labels[key])
		})
	}
	if j.count > 1 {
		w.block("constraint", func() { w.raw("distinct_hosts", "true") })
	}
}

// writeRetries allows retries+1 starts. Restarts and reschedules multiply, so
// only one of the two gets any.
func (j *job) writeRetries(w *writer) {
	policy := func(kind string, attempts int) {
		w.block(kind, func() {
			if w.raw("attempts", strconv.Itoa(attempts)); attempts == 0 {
				return
			}
			w.set("interval", forever)
			w.set("delay", "1s")
			if kind == "reschedule" {
				w.set("delay_function", "constant")
			}
		})
	}
	if j.everyNode {
		policy("restart", j.retries)
		return
	}
	policy("restart", 0)
	policy("reschedule", j.retries)
}

func (j *job) writeTask(w *writer) {
	s := newShield(j)
	env := map[string]string{}
	for name, value := range j.env {
		env[name] = s.envValue(value)
	}
	argv := make([]string, len(j.argv))
	for i, arg := range j.argv {
		argv[i] = s.setting(arg)
	}
	workDir := s.setting(j.workDir)

	w.block(`task "main"`, func() {
		w.set("driver", "raw_exec")
		if j.user != "" {
			w.set("user", j.user)
		}
		if s.used {
			w.block("meta", func() {
				w.comment("Stands for the $ of each ${name} below that the node must leave alone.")
				w.set(s.key, "$")
			})
		}
		w.table("env", env)
		w.block("config", func() {
			w.set("command", argv[0])
			if len(argv) > 1 {
				w.list("args", argv[1:])
			}
			if workDir != "" {
				w.set("work_dir", workDir)
			}
		})
	})
}
