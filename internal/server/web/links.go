package web

import (
	"muster/internal/health/problem"
	"muster/pb"
)

// link returns the path of a page, such as /jobs/default/web. Problems link to pages too, so their package has the rule.
func link(section string, names ...string) string { return problem.Path(section, names...) }

// namedJob is a pb.Job or a pb.JobRef.
type namedJob interface {
	GetNamespace() string
	GetName() string
}

func jobLink(job namedJob) string { return link("jobs", job.GetNamespace(), job.GetName()) }

// eventLink returns the page of an event's subject, or "" if it has none.
func eventLink(e *pb.EventEntry) string {
	switch {
	case e.Namespace != "" && e.Kind != pb.Event_cluster:
		return link("jobs", e.Namespace, e.Subject)
	case e.Kind == pb.Event_node:
		return link("nodes", e.Subject)
	default:
		return ""
	}
}
