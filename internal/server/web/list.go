package web

import (
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	// listLimit is how many items a list shows at a time.
	listLimit      = 50
	maxFilterBytes = 200
)

// list is the part of a list that is shown, with the links to the other parts.
type list[T any] struct {
	Items []T
	// Total counts all items that pass the filters.
	Total uint32
	User  user

	// Text and Troubled are the filters.
	Text     string
	Troubled bool

	// First and Last are the positions of the items shown, counted from 1.
	First, Last uint32
	// Previous and Next are links, which are empty at the ends of the list.
	Previous, Next string
	// LostThrough is set if items up to that time may have been dropped.
	LostThrough *timestamppb.Timestamp
}

// Filtered reports whether the list may be empty only because of its filters or its offset.
func (l list[T]) Filtered() bool { return l.Text != "" || l.Troubled || l.First > 1 }

// listQuery returns the filters and the offset that the URL asks for.
func (r *request) listQuery() *pb.FindRequest {
	// A malformed offset is 0, and a huge one is the largest of 24 bits, so that sums with it cannot overflow.
	offset, _ := strconv.ParseUint(r.formValue("from"), 10, 24)
	return &pb.FindRequest{
		Text:     textfmt.Truncate(strings.TrimSpace(r.formValue("q")), maxFilterBytes),
		Troubled: r.formValue("troubled") != "",
		Offset:   uint32(offset),
		Limit:    listLimit,
	}
}

// newList returns the list for the items that query has found, out of total.
func newList[T any](r *request, query *pb.FindRequest, items []T, total uint32) list[T] {
	l := list[T]{
		Items:    items,
		Total:    total,
		User:     r.user,
		Text:     query.Text,
		Troubled: query.Troubled,
		First:    query.Offset + 1,
		Last:     query.Offset + uint32(len(items)),
	}
	if query.Offset > 0 {
		// From beyond the end of a list that has shrunk, this leads to its last items.
		end := min(query.Offset, total)
		l.Previous = r.offsetLink(end - min(end, query.Limit))
	}
	if l.Last < total {
		l.Next = r.offsetLink(l.Last)
	}
	return l
}

// offsetLink returns a link to the same page with the same filters, at another offset.
func (r *request) offsetLink(offset uint32) string {
	params := r.httpRequest.URL.Query()
	params.Set("from", formatUint(offset))
	return "?" + params.Encode()
}

// applyOffsetAndLimit is for a call that has no offset, and returns its items from the first on.
func applyOffsetAndLimit[T any](query *pb.FindRequest, items []T) []T {
	items = items[min(len(items), int(query.Offset)):]
	return items[:min(len(items), int(query.Limit))]
}

func (r *request) findJobs(query *pb.FindRequest) (list[*pb.JobRow], error) {
	found, err := r.views.FindJobs(r.ctx, query)
	return newList(r, query, found.GetJobs(), found.GetTotal()), err
}

func (r *request) findAllocs(query *pb.FindRequest) (list[*pb.Alloc], error) {
	found, err := r.views.FindAllocs(r.ctx, query)
	return newList(r, query, found.GetAllocs(), found.GetTotal()), err
}

func (r *request) findRuns(query *pb.FindRequest) (list[runRow], error) {
	found, err := r.views.FindRuns(r.ctx, query)
	var rows []runRow
	for _, s := range found.GetRuns() {
		row := r.newRunRow(s.Run)
		if query.Owner == nil {
			row.Job = qualifiedName(s.Job.Namespace, s.Job.Name)
		}
		rows = append(rows, row)
	}
	return newList(r, query, rows, found.GetTotal()), err
}

func (r *request) findNodes(query *pb.FindRequest) (list[*pb.Node], error) {
	found, err := r.views.FindNodes(r.ctx, query)
	return newList(r, query, found.GetNodes(), found.GetTotal()), err
}

func (r *request) findServices(query *pb.FindRequest) (list[*pb.ServiceSummary], error) {
	found, err := r.views.FindServices(r.ctx, query)
	return newList(r, query, found.GetServices(), found.GetTotal()), err
}

func (r *request) findInstances(query *pb.FindRequest) (list[*pb.Instance], error) {
	found, err := r.views.FindInstances(r.ctx, query)
	return newList(r, query, found.GetInstances(), found.GetTotal()), err
}

func (r *request) findEvents(query *pb.FindRequest) (list[*pb.EventEntry], error) {
	found, err := r.views.FindEvents(r.ctx, query)
	events := newList(r, query, found.GetEvents(), found.GetTotal())
	events.LostThrough = found.GetLostThrough()
	return events, err
}
