package dispatcher

import (
	"muster/internal/job/redact"
	"muster/pb"
	"muster/store"
)

// This file takes a job's secrets out of what nodes say of it. A cause may quote a command
// or an address, and it goes on into events, problems and webhooks, which anyone may read.

// hideSecrets edits the statuses in place.
func (d *Dispatcher) hideSecrets(reports []store.StatusReport) {
	versions := make([][2]*pb.Version, len(reports))
	d.store.View(func(state *store.State) {
		for i, r := range reports {
			if a := state.Alloc(r.Alloc); a != nil {
				versions[i] = [2]*pb.Version{a.Job.Versions[a.Placed.Version], a.Job.Versions[r.Status.GetVersion()]}
			}
		}
	})

	known := map[[2]*pb.Version]*redact.Secrets{}
	for i, r := range reports {
		secrets, ok := known[versions[i]]
		if !ok {
			secrets = redact.Of(versions[i][:]...)
			known[versions[i]] = secrets
		}
		if secrets != nil && r.Status != nil {
			hideInStatus(secrets, r.Status)
		}
	}
}

func hideInStatus(secrets *redact.Secrets, status *pb.Status) {
	status.Cause = secrets.Text(status.Cause)
	status.Output = secrets.Text(status.Output)
	for _, task := range status.Tasks {
		task.Cause = secrets.Text(task.Cause)
	}
	for _, check := range status.Checks {
		check.Output = secrets.Text(check.Output)
	}
}

// notePull passes on what a node says of a pull.
func (s *session) notePull(status *pb.PullStatus) {
	var version *pb.Version
	s.d.store.View(func(state *store.State) {
		if part := state.PullsOn(s.state.node)[status.Id]; part != nil {
			version = part.Version
		}
	})
	status.Cause = redact.Of(version).Text(status.Cause)
	s.d.store.Note(store.NotePullStatus(s.state.node, status))
}
