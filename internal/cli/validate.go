package cli

import (
	"time"

	"muster/internal/base/textfmt"
)

func validateCommand() *command {
	return &command{
		name: "validate", words: "FILE", summary: "Check a job file, with no cluster", example: "muster validate examples/web.hcl",
		flags: fileFlags(jsonFlag(), namespaceFlag()),
		run: func(in *invocation) error {
			file, err := in.readJob(in.arg(0))
			if err == nil {
				err = file.CheckDue(time.Now())
			}
			if err != nil {
				return err
			}
			spec, tasks := file.Spec, 0
			for _, g := range spec.Groups {
				tasks += len(g.Tasks)
			}
			return in.show(spec, func() {
				in.print("%s is a valid %s job: %s, %s", spec.Name, spec.Type, textfmt.Count(len(spec.Groups), "group"), textfmt.Count(tasks, "task"))
				in.printUpcoming(spec)
			})
		},
	}
}
