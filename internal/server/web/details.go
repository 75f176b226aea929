package web

import (
	"context"

	"muster/pb"
)

func allocPage(v *visit) (page, error) {
	s, err := v.control.GetAlloc(v.ctx, &pb.GetAllocRequest{Id: v.path("id")})
	if err != nil {
		return page{}, err
	}
	a := s.Alloc
	data := struct {
		*pb.AllocStatus
		Who     viewer
		Buttons []button
		Log     logView
	}{AllocStatus: s, Who: v.who, Log: newLogView(&pb.JobRef{Name: a.Id}, 1, len(a.Tasks) > 1)}
	if a.State == pb.Alloc_unknown || !a.Stopping && (a.State == pb.Alloc_pending || a.State == pb.Alloc_running) {
		data.Buttons = v.offer(target{"alloc": {a.Id}}, stopAlloc)
	}
	return page{a.Slot, "/jobs", "alloc", data}, nil
}

func (v *visit) getRun(id string) (*pb.RunStatus, error) {
	ctx, cancel := context.WithCancel(v.ctx)
	defer cancel()
	stream, err := v.control.WatchRun(ctx, &pb.IdRequest{Id: id})
	if err != nil {
		return nil, err
	}
	return stream.Recv()
}

func runPage(v *visit) (page, error) {
	s, err := v.getRun(v.path("id"))
	if err != nil {
		return page{}, err
	}
	data := struct {
		Job      *pb.JobRef
		Run      runRow
		Problems []problem
		Allocs   list[*pb.Alloc]
		Log      logView
	}{Job: s.Job, Run: v.runRows([]*pb.Run{s.Run})[0], Log: newLogView(&pb.JobRef{Name: s.Run.Id}, s.Run.Slots, !s.Alone)}
	for _, w := range s.Waiting {
		data.Problems = append(data.Problems, v.waitingProblem(s.Job, w))
	}
	req := v.find()
	req.Owner = &pb.FindRequest_Run{Run: s.Run.Id}
	data.Allocs, err = v.findAllocs(req)
	return page{"Run " + short(s.Run.Id), "/jobs", "run", data}, err
}

// nodeEvents is how many of a node's newest events its page has.
const nodeEvents = 10

func nodePage(v *visit) (page, error) {
	s, err := v.control.GetNode(v.ctx, &pb.GetNodeRequest{Name: v.path("node")})
	if err != nil {
		return page{}, err
	}
	n, offered := s.Node, []*action{cordon, drain}
	if n.Drain != nil {
		offered = []*action{undrain}
	} else if n.Cordoned {
		offered = []*action{undrain, drain}
	}
	data := struct {
		Node     *pb.Node
		Buttons  []button
		Problems []problem
		Allocs   list[*pb.Alloc]
		Events   list[*pb.EventEntry]
	}{Node: n, Buttons: v.offer(target{"node": {n.Name}}, offered...), Problems: nodeProblems(s)}
	req, owner := v.find(), &pb.FindRequest_Node{Node: n.Name}
	req.Owner = owner
	if data.Allocs, err = v.findAllocs(req); err == nil {
		data.Events, err = v.findEvents(&pb.FindRequest{Owner: owner, Limit: nodeEvents})
	}
	return page{n.Name, "/nodes", "node", data}, err
}
