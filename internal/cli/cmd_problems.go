package cli

import (
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/health/problem"
	"muster/pb"
)

func problemsCommand() *command {
	return &command{
		name:    "problems",
		args:    "[JOB]",
		summary: "List what needs attention, with causes; exit with 1 if there is any",
		example: "muster problems",
		flags:   queryFlags(),
		run:     withClient(listProblems),
	}
}

func listProblems(in *invocation, c *client) error {
	list, err := c.ListProblems(in.ctx, &pb.ListProblemsRequest{Job: in.jobArg()})
	if err != nil {
		return err
	}
	switch {
	case in.Bool("json"):
		err = in.printJSON(list)
	case len(list.Problems) == 0:
		in.printf("Nothing is wrong.")
	default:
		in.printProblems(list.Problems)
		if list.ProblemsOmitted > 0 {
			in.notef("%d more are not shown", list.ProblemsOmitted)
		}
	}
	if err == nil && len(list.Problems) > 0 {
		return &exitError{code: exitFailed}
	}
	return err
}

// printProblems prints each problem's line, and below that all else that it has.
func (in *invocation) printProblems(problems []*pb.Problem) {
	for i, p := range problems {
		if i > 0 {
			in.printf("")
		}
		in.printf("%s", escapeLine(problem.Line(p)))
		for _, detail := range p.Details {
			if !strings.Contains(p.Cause, detail) {
				in.printf("  - %s", escapeLine(detail))
			}
		}

		facts := []string{p.Severity.String(), p.Kind.String(), "for " + formatAge(p.Since)}
		if namespace := formatNamespace(p.Namespace); namespace != "" {
			facts = append(facts, "in the namespace "+namespace)
		}
		in.printf("  %s%s", strings.Join(facts, ", "), nextAttempt(p))
		if p.Cure != "" {
			in.printf("  Cure: %s", escapeLine(p.Cure))
		}
		if !strings.HasPrefix(p.Link, "/") {
			in.printf("  %s", escapeLine(p.Link))
		}
	}
}

// nextAttempt returns the end of a line that says when a problem's next attempt is, or "".
func nextAttempt(p *pb.Problem) string {
	if p.RetryAt == nil {
		return ""
	}
	return "; next attempt in " + textfmt.CoarseDuration(time.Until(p.RetryAt.AsTime()))
}

// addProblems adds a field for each problem.
func (t *table) addProblems(problems []*pb.Problem) {
	for _, p := range problems {
		t.addField(textIfElse(problem.NeedsAttention(p), "Problem", "Waiting"), problem.Line(p)+nextAttempt(p))
	}
}
