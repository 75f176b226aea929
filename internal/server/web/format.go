package web

import (
	"cmp"
	"fmt"
	"html/template"
	"net"
	"net/url"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/pb"
)

var functions = template.FuncMap{
	"link":      link,
	"jobLink":   jobLink,
	"eventLink": eventLink,
	"named":     named,
	"short":     short,
	"number":    number,
	"count":     count,
	"iso":       func(t *timestamppb.Timestamp) string { return t.AsTime().Format(time.RFC3339Nano) },
	"utc":       func(t *timestamppb.Timestamp) string { return t.AsTime().Format(time.DateTime) + " UTC" },
	"since":     func(t *timestamppb.Timestamp) string { return textfmt.Roughly(time.Since(t.AsTime())) },
	"until":     func(t *timestamppb.Timestamp) string { return textfmt.Roughly(time.Until(t.AsTime())) },
	"percent":   func(part, whole uint32) string { return percent(float64(part) / float64(max(1, whole))) },
	"prose":     prose,
	"text":      func(s string) string { return textfmt.Printable(strings.ReplaceAll(s, "\r\n", "\n"), "\t\n") },
	"took":      took,
	"restarts":  restarts,
	"gauges":    nodeGauges,
	"pips":      pips,
	"address":   address,

	"jobBadge":     jobBadge,
	"rowBadge":     rowBadge,
	"allocBadge":   allocBadge,
	"taskBadge":    taskBadge,
	"runBadge":     runBadge,
	"nodeBadge":    nodeBadge,
	"checkBadge":   checkBadge,
	"rolloutBadge": rolloutBadge,
}

// link joins names into a path. A name may be any text, but never begins with a
// space, so one is put before those that a browser or the router would fold away.
func link(section string, names ...string) string {
	path := "/" + section
	for _, name := range names {
		if name == "." || name == ".." || name == "/" {
			name = " " + name
		}
		path += "/" + url.PathEscape(name)
	}
	return path
}

// jobName is a job, or a reference to one.
type jobName interface {
	GetNamespace() string
	GetName() string
}

func jobLink(job jobName) string { return link("jobs", job.GetNamespace(), job.GetName()) }

// named returns a name with its namespace, unless that goes without saying.
func named(namespace, name string) string {
	if namespace == "" || namespace == jobspec.DefaultNamespace {
		return name
	}
	return namespace + "/" + name
}

func eventLink(e *pb.EventEntry) string {
	switch {
	case e.Namespace != "":
		return link("jobs", e.Namespace, e.Subject)
	case e.Kind == pb.Event_node:
		return link("nodes", e.Subject)
	}
	return ""
}

func address(i *pb.Instance) string {
	if i.Port == 0 {
		return i.Address
	}
	return net.JoinHostPort(i.Address, fmt.Sprint(i.Port))
}

func short(id string) string { return id[:min(8, len(id))] }

func number(n uint32) string { return humanize.Comma(int64(n)) }

func count(n uint32, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return number(n) + " " + noun + "s"
}

func percent(fraction float64) string {
	return humanize.FtoaWithDigits(100*max(0, min(1, fraction)), 2) + "%"
}

func length(r *pb.Run) time.Duration {
	if r.Started == nil {
		return 0
	}
	return max(0, cmp.Or(r.Ended, timestamppb.Now()).AsTime().Sub(r.Started.AsTime()))
}

func took(r *pb.Run) string {
	if r.Started == nil {
		return ""
	}
	return duration(length(r))
}

func duration(d time.Duration) string {
	switch {
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < 10*time.Second:
		return d.Round(100 * time.Millisecond).String()
	}
	return textfmt.Duration(d.Round(time.Second))
}

func restarts(a *pb.Alloc) (n uint32) {
	for _, t := range a.Tasks {
		n += t.Restarts
	}
	return n
}

// phrase is a piece of one of Muster's own messages.
type phrase struct {
	Text string
	Code bool
}

// prose makes a sentence of a message, and marks its `commands`.
func prose(message string) (phrases []phrase) {
	for i, text := range strings.Split(capital(message), "`") {
		phrases = append(phrases, phrase{text, i%2 == 1})
	}
	return phrases
}

func capital(s string) string {
	if s == "" || s[0] < 'a' || s[0] > 'z' {
		return s
	}
	return strings.ToUpper(s[:1]) + s[1:]
}

// gauge is how much of something is reserved.
type gauge struct {
	Name, Amount string
	fraction     float64
}

// Width returns the length of the bar.
func (g gauge) Width() string { return percent(g.fraction) }

// Percent returns the share as people read it.
func (g gauge) Percent() string { return fmt.Sprintf("%.0f%%", 100*g.fraction) }

// Tight reports whether little is left.
func (g gauge) Tight() bool { return g.fraction >= 0.9 }

func loadGauges(l *pb.Load) []gauge {
	of := func(name string, used, all int64, step float64, units ...string) gauge {
		scale := 1.0
		for len(units) > 1 && float64(all) >= scale*step {
			scale, units = scale*step, units[1:]
		}
		in := func(n int64) string { return humanize.FtoaWithDigits(float64(n)/scale+0.05, 1) }
		return gauge{name, fmt.Sprintf("%s of %s %s", in(used), in(all), units[0]), float64(used) / float64(max(1, all))}
	}
	return []gauge{
		of("CPU", l.GetCpuUsed(), l.GetCpu(), 1000, "MHz", "GHz", "THz"),
		of("Memory", l.GetMemoryUsed(), l.GetMemory(), 1024, "MiB", "GiB", "TiB"),
	}
}

func nodeGauges(n *pb.Node) []gauge {
	used, capacity := n.GetUsed(), n.Info.GetCapacity()
	return loadGauges(&pb.Load{
		CpuUsed: int64(used.GetCpu()), Cpu: int64(capacity.GetCpu()), MemoryUsed: int64(used.GetMemory()), Memory: int64(capacity.GetMemory()),
	})
}
