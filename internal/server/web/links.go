package web

import (
	"net/url"

	"muster/pb"
)

// link returns the path of a page, such as /jobs/default/web. A name may be any
// text, and a browser or the router would fold away ".", ".." and "/". No name
// begins with a space, so one is put before those three, and pathValue trims it.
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

// namedJob is a pb.Job or a pb.JobRef.
type namedJob interface {
	GetNamespace() string
	GetName() string
}

func jobLink(job namedJob) string { return link("jobs", job.GetNamespace(), job.GetName()) }

// eventLink returns the page of an event's subject, or "" if it has none.
func eventLink(e *pb.EventEntry) string {
	switch {
	case e.Namespace != "":
		return link("jobs", e.Namespace, e.Subject)
	case e.Kind == pb.Event_node:
		return link("nodes", e.Subject)
	default:
		return ""
	}
}
