package process

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"os/user"
	"strconv"
	"strings"

	"muster/nodeagent/internal/baseline"
	"muster/pb"
)

// defaultUser is who an exec task runs as if it names no user.
const defaultUser = "nobody"

// nobodyID is the uid and gid of the user nobody, on a host that does not list that user.
const nobodyID = 65534

// User returns a raw_exec task's user, or nil if that is the agent's own. An exec
// task always has one, which is nobody by default.
func (d *Driver) User(spec *pb.Task) (*pb.User, error) {
	if spec.GetExec() == nil {
		if spec.User == "" {
			return nil, nil
		}
		return lookupUser(spec.User)
	}

	u, err := lookupUser(cmp.Or(spec.User, defaultUser))
	if err != nil {
		return nil, err
	}
	if u == nil {
		u = &pb.User{} // the agent's own, and only root runs exec tasks
	}
	if d.config.AllowPrivileged {
		return u, nil
	}

	// Groups such as docker and disk amount to root.
	u.Groups = nil
	return u, checkUnprivileged(spec.User, u)
}

// lookupUser reads NAME or UID, with an optional :GROUP. It returns nil for the agent's own user.
func lookupUser(text string) (*pb.User, error) {
	name, group, hasGroup := strings.Cut(text, ":")
	u, err := lookupAccount(name)
	if err != nil {
		return nil, err
	}
	if hasGroup {
		u.Groups = nil
		u.Gid, err = lookupGroup(group)
		if err != nil {
			return nil, err
		}
	}

	self := uint32(os.Geteuid())
	ownGroup := !hasGroup || u.Gid == uint32(baseline.GID())
	if u.Uid == self && ownGroup {
		return nil, nil
	}
	if self != 0 {
		return nil, fmt.Errorf("cannot run the task as %s, because the agent is not root", text)
	}
	return u, nil
}

// lookupAccount finds a user by name or number. A number that the host does not list is its own group.
func lookupAccount(name string) (*pb.User, error) {
	uid, numeric := parseID(name)
	lookup := user.Lookup
	if numeric {
		lookup = user.LookupId
	}

	entry, err := lookup(name)
	switch {
	case err == nil:
		return userOf(entry), nil
	case numeric:
		return &pb.User{Uid: uid, Gid: uid}, nil
	case name == "nobody":
		return &pb.User{Uid: nobodyID, Gid: nobodyID}, nil
	}
	return nil, fmt.Errorf("this node has no user %q; add it there, or give a number", name)
}

func userOf(entry *user.User) *pb.User {
	u := &pb.User{}
	u.Uid, _ = parseID(entry.Uid)
	u.Gid, _ = parseID(entry.Gid)
	groups, _ := entry.GroupIds() // on a host with no list of groups, it is in none
	for _, group := range groups {
		gid, _ := parseID(group)
		u.Groups = append(u.Groups, gid)
	}
	return u
}

// lookupGroup finds a group by name or number.
func lookupGroup(name string) (uint32, error) {
	if entry, err := user.LookupGroup(name); err == nil {
		name = entry.Gid
	}
	gid, ok := parseID(name)
	if !ok {
		return 0, fmt.Errorf("this node has no group %q; add it there, or give a number", name)
	}
	return gid, nil
}

// checkUnprivileged refuses a user who is root, or who is to have a group of the host's other than its own.
func checkUnprivileged(name string, u *pb.User) error {
	if u.Uid == 0 {
		return fmt.Errorf("the user %s is root, which needs a node with --allow %s", name, pb.AllowPrivileged)
	}

	gid := strconv.FormatUint(uint64(u.Gid), 10)
	account, _ := user.LookupId(strconv.FormatUint(uint64(u.Uid), 10))
	group, _ := user.LookupGroupId(gid)
	ownGroup := account != nil && account.Gid == gid
	hostGroup := group != nil && u.Gid != nobodyID && !ownGroup
	if u.Gid == 0 || hostGroup {
		return fmt.Errorf("the user %s would have a group of this node's, which needs --allow %s", name, pb.AllowPrivileged)
	}
	return nil
}

// parseID reads a uid or gid. It refuses the highest number, which to the kernel means "no change".
func parseID(text string) (uint32, bool) {
	n, err := strconv.ParseUint(text, 10, 32)
	return uint32(n), err == nil && n != math.MaxUint32
}
