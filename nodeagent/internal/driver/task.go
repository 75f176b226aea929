package driver

import (
	"cmp"
	"io"
	"net/netip"
	"strconv"
	"strings"

	"muster/nodeagent/internal/allocdir"
	"muster/pb"
)

// Key names a task on its node.
type Key struct{ Alloc, Task string }

// KeyOf returns a reference as a value that can be compared.
func KeyOf(ref *pb.TaskRef) Key { return Key{Alloc: ref.GetAlloc(), Task: ref.GetTask()} }

// String returns the form in which the key names records and cgroups.
func (k Key) String() string { return k.Alloc + "." + k.Task }

// Unseen returns the exit of a task that ended while nothing was watching it.
func Unseen() *pb.Exit { return &pb.Exit{How: &pb.Exit_Unseen{Unseen: true}} }

// Task is one attempt at a task, whose directories exist.
type Task struct {
	Ref     *pb.TaskRef
	Attempt uint32
	// Spec holds the driver's config, the user, the resources and the log settings, with every ${name} expanded.
	Spec *pb.Task
	// Namespace, Job and Group name what the task belongs to.
	Namespace, Job, Group string

	// Env, and the args in Spec, may be large. So Start alone is given both, and Exec only Env.
	Env             []string
	Dir             allocdir.TaskDir
	User            *pb.User // as returned by Driver.User
	Volumes         []*pb.Mount
	Cores           []uint32
	MHz             uint32     // its share of the node, also if that was asked for in cores
	DisconnectLease *pb.Tether // nil unless the task must stop when the node loses its leader

	// Confined keeps from the task all of the host's files that it can do without, and HostVolumes wherever they are.
	Confined    bool
	HostVolumes map[string]*pb.HostVolume

	Network *pb.Network
	// These two are the alloc's, if the task is on the private network. Network then has its DNS settings.
	NetworkNamespace string
	PrivateAddress   netip.Addr
	Ports            map[string]Port // the group's, by name

	// GroupTasks are all the tasks of the group, for settings that they share. They
	// are as typed, and Expand resolves their strings in this task's environment.
	GroupTasks []*pb.Task
	Expand     func(string) string
}

// Port is where a port is on the host, and the number that the task listens on.
type Port struct {
	Host netip.AddrPort
	To   uint16
}

// Command is a program to run beside a task, with the task's user, variables and files.
type Command struct {
	Argv []string
	// Stdin may be nil. A read of it may still be under way when the command has ended.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Terminal, if set, gives the command a terminal. All its output then goes to Stdout.
	Terminal *Terminal
}

// Terminal describes the user's terminal.
type Terminal struct {
	Type    string // as in $TERM
	Size    *pb.TerminalSize
	Resized <-chan *pb.TerminalSize
}

// MemoryLimit returns the MiB at which a task is killed.
func MemoryLimit(spec *pb.Task) uint32 {
	return cmp.Or(spec.Resources.MemoryMax, spec.Resources.Memory)
}

// CoreList formats cores as a cpuset does, as in "0,2,3".
func CoreList(cores []uint32) string {
	numbers := make([]string, len(cores))
	for i, core := range cores {
		numbers[i] = strconv.FormatUint(uint64(core), 10)
	}
	return strings.Join(numbers, ",")
}
