package web

import (
	"cmp"
	"crypto/rand"
	"net/http"
	"net/url"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// action is a change that a user can make with a button. Its target, such as the
// job or the node, is in the query of its URL.
type action struct {
	// name is the last part of the URL.
	name  string
	label string
	// confirmLabel is for the dialog's button, if that differs.
	confirmLabel string
	style        buttonStyle
	// role is the least that is offered the button. Who may make the change is for the leader to say.
	role pb.TokenRecord_Role

	confirm confirmFunc
	perform performFunc
}

type (
	// confirmFunc returns what the user is asked before an action.
	confirmFunc func(*request) (confirmation, error)
	// performFunc makes the change, and says what it did.
	performFunc func(*request) (reply, error)
)

// confirmation is the content of the dialog that comes before an action.
type confirmation struct {
	Title  string
	Effect string

	// The other fields each add a part to the dialog if they are set.

	// JobChange is the number of the job's latest change. The form sends it back to unlessJobChanged.
	JobChange *uint32
	// Diff is shown as what will change.
	Diff []settingDiff
	// Plan is shown as what will happen.
	Plan *planView
	// Fields are sent back as they are.
	Fields map[string]string
	// Item asks for an item of a variable.
	Item *itemForm
	// Groups asks for a group and a count.
	Groups []*pb.Group
	// Inputs asks for the meta and the payload of a parameterized job.
	Inputs *pb.Parameterized
	// AskDeadline asks for the deadline of a drain.
	AskDeadline bool
}

// confirmationView is the data of the template "confirm".
type confirmationView struct {
	confirmation
	Button    button
	RequestID string
}

type button struct {
	Name, Label, Link string
	Style             buttonStyle
}

// buttonStyle is a class in the style sheet.
type buttonStyle string

const (
	primaryButton buttonStyle = "primary"
	dangerButton  buttonStyle = "danger"
)

func (a *action) button(target url.Values) button {
	return button{Name: a.name, Label: a.label, Link: "/do/" + a.name + "?" + target.Encode(), Style: a.style}
}

func (a *action) isOfferedTo(u user) bool { return u.GetRole() >= a.role }

// buttons returns a button for each of the actions that the user's role allows.
func (r *request) buttons(target url.Values, actions ...*action) []button {
	var buttons []button
	for _, a := range actions {
		if a.isOfferedTo(r.user) {
			buttons = append(buttons, a.button(target))
		}
	}
	return buttons
}

// jobTarget returns the target of an action on a job.
func jobTarget(job namedJob) url.Values {
	return url.Values{"namespace": {job.GetNamespace()}, "job": {job.GetName()}}
}

func findAction(name string) (*action, error) {
	for _, a := range allActions {
		if a.name == name {
			return a, nil
		}
	}
	return nil, status.Errorf(codes.NotFound, "there is no action %.40q", name)
}

// serveConfirmation answers with the dialog of an action.
func serveConfirmation(w http.ResponseWriter, r *request) error {
	r, cancel := r.withCallTimeout()
	defer cancel()

	a, err := findAction(r.pathValue("action"))
	if err != nil {
		return err
	}
	if err := r.loadUser(); err != nil {
		return err
	}
	if !a.isOfferedTo(r.user) {
		return status.Errorf(codes.PermissionDenied, "this needs a token with the role %s, and this one has %s", a.role, r.user.Role)
	}
	content, err := a.confirm(r)
	if err != nil {
		return err
	}

	confirmed := a.button(r.httpRequest.URL.Query())
	confirmed.Label = cmp.Or(a.confirmLabel, a.label)
	r.writeHTML(w, http.StatusOK, "confirm", confirmationView{
		confirmation: content,
		Button:       confirmed,
		// The id is made with the dialog, so that two clicks on its button are one request.
		RequestID: rand.Text(),
	})
	return nil
}

// serveAction performs an action when its dialog is submitted.
func serveAction(w http.ResponseWriter, r *request) error {
	r, cancel := r.withCallTimeout()
	defer cancel()

	a, err := findAction(r.pathValue("action"))
	if err != nil {
		return err
	}
	result, err := a.perform(r)
	if err != nil {
		return err
	}
	writeReply(w, http.StatusOK, result)
	return nil
}
