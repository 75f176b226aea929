package notify

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/internal/health/problem"
	"muster/pb"
)

// maxTextProblems is how many problems a text words.
const maxTextProblems = 10

// complete returns a body with its problems and its text. consoleURL is what the links begin with.
func complete(stored *pb.Notification, consoleURL string) *pb.Notification {
	body := proto.CloneOf(stored)
	job := &pb.JobRef{Namespace: body.Namespace, Name: body.Job}
	var found *pb.Problem
	switch {
	case body.Run != nil:
		found = problem.OfRun(job, body.Run)
	case body.Deployment != nil:
		found = problem.OfDeployment(job, body.Deployment)
	}
	if found != nil {
		found.Since = body.Time
		found.Link = consoleURL + found.Link
		body.Problems = []*pb.Problem{found}
	}
	body.Text = strings.Join(lines(body), "\n")
	return body
}

func lines(body *pb.Notification) []string {
	var text []string
	for _, p := range body.Problems[:min(len(body.Problems), maxTextProblems)] {
		text = append(text, inNamespace(body, problem.Line(p)))
		if p.Cure != "" {
			text = append(text, "Cure: "+p.Cure)
		}
		if !strings.HasPrefix(p.Link, "/") {
			text = append(text, p.Link)
		}
	}
	if more := len(body.Problems) - maxTextProblems; more > 0 {
		text = append(text, fmt.Sprintf("%d more; `muster problems` lists them", more))
	}
	if news := goodNews(body); news != "" {
		text = append(text, inNamespace(body, news))
	}
	return text
}

// goodNews words what a body tells besides problems, or returns "".
func goodNews(body *pb.Notification) string {
	var ended []string
	for _, p := range body.Health.GetEnded() {
		ended = append(ended, p.Summary)
	}
	switch {
	case body.Health.GetStopped():
		return body.Job + " has been stopped"
	case len(ended) > 0 && body.Job != "":
		return body.Job + " has recovered"
	case len(ended) > 0:
		return "No longer so: " + textfmt.JoinFirst(ended, maxTextProblems)
	case len(body.Problems) > 0:
		return ""
	case body.Run != nil:
		return fmt.Sprintf("run %.8s of %s %s", body.Run.Id, body.Job, pastTense(body.Run.State.String()))
	default:
		return fmt.Sprintf("the rollout of version %d of %s %s", body.Deployment.GetVersion(), body.Job,
			pastTense(body.Deployment.GetState().String()))
	}
}

func pastTense(state string) string {
	if state == "succeeded" {
		return state
	}
	return "was " + state
}

func inNamespace(body *pb.Notification, line string) string {
	if body.Namespace == "" || body.Namespace == "default" {
		return line
	}
	return "[" + body.Namespace + "] " + line
}

// chatEscaper keeps a task's output, which may be in a cause, from making a link or calling on a whole channel.
// Slack reads <...> as markup, and Mattermost @all and [text](url). The joiner has no width.
var chatEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "@", "@\u2060", "](", "]\u2060(")
