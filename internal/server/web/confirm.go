package web

import (
	"context"
	"crypto/rand"
	"net/http"
	"net/url"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// action is something that a visitor can change. GET at its address asks the
// question, and POST does it.
type action struct {
	name, label string
	// role decides who is offered it. Who may do it is for the leader to say.
	role  pb.TokenRecord_Role
	style style
	ask   func(*visit) (question, error)
	do    func(*visit) (reply, error)
}

// style is a button's class in the style sheet.
type style string

const (
	primary style = "primary"
	danger  style = "danger"
)

// target is the query that says what an action is done to.
type target url.Values

func jobTarget(j jobName) target {
	return target{"namespace": {j.GetNamespace()}, "job": {j.GetName()}}
}

type button struct {
	Name, Label, Link string
	Style             style
}

// offer returns a button for each action that the visitor may take.
func (v *visit) offer(to target, actions ...*action) (buttons []button) {
	for _, a := range actions {
		if v.who.GetRole() >= a.role {
			buttons = append(buttons, button{a.name, a.label, "/do/" + a.name + "?" + url.Values(to).Encode(), a.style})
		}
	}
	return buttons
}

// question is a confirmation. Of the fields after Effect, an action sets those that its form needs.
type question struct {
	Title, Effect string

	// Change is the job's, for an action that must not fall on a later one than was shown.
	Change   *uint32
	Changes  []change
	Groups   []*pb.Group
	Inputs   *pb.Parameterized
	Deadline bool
}

func (v *visit) action() (*action, error) {
	for _, a := range actions {
		if a.name == v.path("action") {
			return a, nil
		}
	}
	return nil, status.Errorf(codes.NotFound, "there is no action %.40q", v.path("action"))
}

func confirm(v *visit, w http.ResponseWriter) error {
	var cancel func()
	v.ctx, cancel = context.WithTimeout(v.ctx, callLimit)
	defer cancel()
	a, err := v.action()
	if err == nil {
		err = v.identify()
	}
	if err != nil {
		return err
	}
	offered := v.offer(target(v.request.URL.Query()), a)
	if len(offered) == 0 {
		return status.Errorf(codes.PermissionDenied, "this needs a token with the role %s, and this one has %s", a.role, v.who.Role)
	}
	q, err := a.ask(v)
	if err == nil {
		// The id is made with the question, so that two clicks on its button are one request.
		v.write(w, http.StatusOK, "confirm", struct {
			question
			Button    button
			RequestID string
		}{q, offered[0], rand.Text()})
	}
	return err
}

func perform(v *visit, w http.ResponseWriter) error {
	var cancel func()
	v.ctx, cancel = context.WithTimeout(v.ctx, callLimit)
	defer cancel()
	a, err := v.action()
	if err != nil {
		return err
	}
	done, err := a.do(v)
	if err == nil {
		answer(w, done)
	}
	return err
}
