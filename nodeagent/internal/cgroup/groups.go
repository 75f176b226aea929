package cgroup

import (
	"errors"
	"path/filepath"

	"muster/pb"
)

// Groups are the groups of one task. Version 2 needs one, and version 1 one in each hierarchy.
type Groups struct {
	// Primary tells which processes are the task's, and accounts for their memory if any does.
	Primary Group
	Others  []Group
}

// GroupsOf returns the groups that a task's record names.
func GroupsOf(record *pb.Process) Groups {
	groups := Groups{Primary: Group(record.Cgroup)}
	for _, dir := range record.OtherCgroups {
		groups.Others = append(groups.Others, Group(dir))
	}
	return groups
}

// Record names the groups in a task's record.
func (gs Groups) Record(record *pb.Process) {
	record.Cgroup = string(gs.Primary)
	for _, g := range gs.Others {
		record.OtherCgroups = append(record.OtherCgroups, string(g))
	}
}

func (gs Groups) all() []Group {
	if gs.Primary == "" {
		return gs.Others
	}
	return append([]Group{gs.Primary}, gs.Others...)
}

func (gs Groups) name() string {
	if all := gs.all(); len(all) > 0 {
		return filepath.Base(string(all[0]))
	}
	return ""
}

// AddProcess moves a process into the groups. Children that it has forked already stay where they are.
func (gs Groups) AddProcess(pid int) error {
	for _, g := range gs.all() {
		if err := g.addProcess(pid); err != nil {
			return err
		}
	}
	return nil
}

func (gs Groups) remove() error {
	var errs []error
	for _, g := range gs.all() {
		errs = append(errs, g.remove())
	}
	return errors.Join(errs...)
}
