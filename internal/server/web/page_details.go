package web

import (
	"context"
	"net/url"
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// allocView is the data of the template "alloc".
type allocView struct {
	*pb.AllocStatus
	User    user
	Buttons []button
	Usage   *usageView
	Log     logView
}

// endedAllocView is the data of the template "ended-alloc".
type endedAllocView struct {
	ID  string
	Log logView
}

// wholeID matches an alloc's id as the console's own links have it.
var wholeID = regexp.MustCompile(`^[0-9a-f]{16}$`)

func allocPage(r *request) (page, error) {
	s, err := r.control.GetAlloc(r.ctx, &pb.GetAllocRequest{Id: r.pathValue("id")})
	// A failed rollout links to its alloc for longer than that is on record, and its node keeps its logs.
	if id := r.pathValue("id"); status.Code(err) == codes.NotFound && wholeID.MatchString(id) {
		view := endedAllocView{ID: id, Log: newLogView(&pb.JobRef{Name: id}, 1, false)}
		return page{Title: "Alloc " + shortID(id), Section: "/jobs", template: "ended-alloc", data: view}, nil
	}
	if err != nil {
		return page{}, err
	}

	a := s.Alloc
	view := allocView{AllocStatus: s, User: r.user, Log: newLogView(&pb.JobRef{Name: a.Id}, 1, len(a.Tasks) > 1)}
	if canStop(a) {
		view.Buttons = r.buttons(url.Values{"alloc": {a.Id}}, stopAllocAction)
	}
	if a.State == pb.Alloc_running {
		view.Usage, err = r.allocUsage(a)
	}
	return page{Title: a.Slot, Section: "/jobs", template: "alloc", data: view}, err
}

func (r *request) allocUsage(a *pb.Alloc) (*usageView, error) {
	usage, err := r.getUsage(&pb.GetUsageRequest{By: pb.GetUsageRequest_alloc, AllocId: a.Id})
	if err != nil || len(usage.Rows) == 0 {
		return nil, err
	}
	return newUsageView(usage.Rows[0], describeUnreported(usage)), nil
}

func canStop(a *pb.Alloc) bool {
	switch a.State {
	case pb.Alloc_unknown:
		return true // Stopping it gives it up, even if it has been told to stop before.
	case pb.Alloc_pending, pb.Alloc_running:
		return !a.Stopping
	default:
		return false
	}
}

// runRow is a run with its buttons.
type runRow struct {
	*pb.Run
	// Job names the run's job, in a list of several jobs' runs.
	Job     string
	Buttons []button
}

func (r *request) newRunRow(run *pb.Run) runRow {
	row := runRow{Run: run}
	beingCancelled := run.Cause != ""
	if run.Live() && !beingCancelled {
		row.Buttons = r.buttons(url.Values{"run": {run.Id}}, cancelRunAction)
	}
	return row
}

func (r *request) newRunRows(runs []*pb.Run) []runRow {
	var rows []runRow
	for _, run := range runs {
		rows = append(rows, r.newRunRow(run))
	}
	return rows
}

// getRun returns the first message of a watch, since the API has no call that gets a run once.
func (r *request) getRun(id string) (*pb.RunStatus, error) {
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	stream, err := r.control.WatchRun(ctx, &pb.IdRequest{Id: id})
	if err != nil {
		return nil, err
	}
	return stream.Recv()
}

// runView is the data of the template "run".
type runView struct {
	Job      *pb.JobRef
	Run      runRow
	Problems []problemView
	Allocs   list[*pb.Alloc]
	Log      logView
}

func runPage(r *request) (page, error) {
	s, err := r.getRun(r.pathValue("id"))
	if err != nil {
		return page{}, err
	}
	query := r.listQuery()
	query.Owner = &pb.FindRequest_Run{Run: s.Run.Id}
	allocs, err := r.findAllocs(query)
	if err != nil {
		return page{}, err
	}

	view := runView{
		Job:      s.Job,
		Run:      r.newRunRow(s.Run),
		Problems: waitingProblems(s.Job, s.Waiting),
		Allocs:   allocs,
		Log:      newLogView(&pb.JobRef{Name: s.Run.Id}, s.Run.Slots, !s.Alone),
	}
	return page{Title: "Run " + shortID(s.Run.Id), Section: "/jobs", template: "run", data: view}, nil
}

// nodeEventsLimit is how many of a node's newest events its page has.
const nodeEventsLimit = 10

// nodeView is the data of the template "node".
type nodeView struct {
	Node     *pb.Node
	Buttons  []button
	Problems []problemView
	Allocs   list[*pb.Alloc]
	Usage    *usageView
	Events   list[*pb.EventEntry]
}

func nodePage(r *request) (page, error) {
	s, err := r.control.GetNode(r.ctx, &pb.GetNodeRequest{Name: r.pathValue("node")})
	if err != nil {
		return page{}, err
	}
	node := s.Node

	owner := &pb.FindRequest_Node{Node: node.Name}
	query := r.listQuery()
	query.Owner = owner
	allocs, err := r.findAllocs(query)
	if err != nil {
		return page{}, err
	}
	events, err := r.findEvents(&pb.FindRequest{Owner: owner, Limit: nodeEventsLimit})
	if err != nil {
		return page{}, err
	}

	view := nodeView{
		Node:     node,
		Buttons:  r.buttons(url.Values{"node": {node.Name}}, nodeActions(node)...),
		Problems: problemViews(s.Problems),
		Usage:    newUsageView(s.Usage, lackingNode(s)),
		Allocs:   allocs,
		Events:   events,
	}
	return page{Title: node.Name, Section: "/nodes", template: "node", data: view}, nil
}

func lackingNode(s *pb.NodeStatus) string {
	if s.Usage.GetUsed() != nil {
		return ""
	}
	return "node " + s.Node.Name
}

// nodeActions returns the actions that make sense in a node's state.
func nodeActions(n *pb.Node) []*action {
	switch {
	case n.Drain != nil && n.Allocs > 0:
		return []*action{undrainAction, deadlineAction}
	case n.Drain != nil:
		return []*action{undrainAction}
	case n.Cordoned:
		return []*action{undrainAction, drainAction}
	default:
		return []*action{cordonAction, drainAction}
	}
}
