package cli

import (
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job/schedule"
	"muster/pb"
)

func validateCommand() *command {
	return &command{
		name:    "validate",
		args:    "FILE",
		summary: "Check a job file, with no cluster",
		example: "muster validate examples/web.hcl",
		flags:   jobFileFlags(jsonFlag(), namespaceFlag()),
		run:     runValidate,
	}
}

func runValidate(in *invocation) error {
	job, err := in.readJobFile(in.arg(0))
	if err != nil {
		return err
	}
	if err := job.CheckDue(time.Now()); err != nil {
		return err
	}

	spec := job.Spec
	if in.Bool("json") {
		return in.printJSON(spec)
	}
	tasks := 0
	for _, g := range spec.Groups {
		tasks += len(g.Tasks)
	}
	in.printf("%s is a valid %s job: %s, %s",
		spec.Name, spec.Type, textfmt.Count(len(spec.Groups), "group"), textfmt.Count(tasks, "task"))
	in.printUpcoming(spec)
	return nil
}

// printUpcoming prints the next few due times of a spec, without asking a cluster.
func (in *invocation) printUpcoming(spec *pb.JobSpec) {
	var times []*timestamppb.Timestamp
	for _, due := range schedule.NewPeriodic(spec.Periodic).Upcoming(time.Now(), 3) {
		times = append(times, pb.Time(due))
	}
	switch {
	case len(times) > 0:
		in.printf("Next due: %s", formatDueTimes(times, spec.Periodic.TimeZone))
	case spec.Periodic.GetDisabled():
		in.printf("Its schedule is not enabled.")
	}
}
