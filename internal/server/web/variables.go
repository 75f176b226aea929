package web

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// This file holds the pages of variables, and their actions. No page has a value in it: only a dialog shows one.

// variablesView is the data of the template "variables".
type variablesView struct {
	list[*pb.Variable]
	Buttons []button
}

func variablesPage(r *request) (page, error) {
	variables, err := r.findVariables(r.listQuery())
	view := variablesView{list: variables, Buttons: r.buttons(url.Values{}, newVariableAction)}
	return page{Title: "Variables", Section: "/variables", template: "variables", data: view}, err
}

func (r *request) findVariables(query *pb.FindRequest) (list[*pb.Variable], error) {
	found, err := r.views.FindVariables(r.ctx, query)
	return newList(r, query, found.GetVariables(), found.GetTotal()), err
}

// variableView is the data of the template "variable".
type variableView struct {
	Variable *pb.Variable // without its items
	Buttons  []button
	Items    []itemRow
}

type itemRow struct {
	Key     string
	Buttons []button
}

func variablePage(r *request) (page, error) {
	ref := &pb.VariableRef{Namespace: r.pathValue("namespace"), Path: r.pathValue("path"), KeysOnly: true}
	v, err := r.control.GetVariable(r.ctx, ref)
	if err != nil {
		return page{}, err
	}

	target := url.Values{"namespace": {v.Namespace}, "path": {v.Path}}
	view := variableView{Variable: v, Buttons: r.buttons(target, addItemAction, deleteVariableAction)}
	for _, key := range slices.Sorted(maps.Keys(v.Items)) {
		actions := []*action{editItemAction}
		if len(v.Items) > 1 {
			actions = append(actions, removeItemAction)
		}
		target.Set("key", key)
		view.Items = append(view.Items, itemRow{Key: key, Buttons: r.buttons(target, actions...)})
	}
	v.Items = nil
	return page{Title: v.Path, Section: "/variables", template: "variable", data: view}, nil
}

const readersEffect = "Tasks whose templates read it are restarted or signalled, as their change_mode says."

var (
	newVariableAction = &action{
		name: "new-variable", label: "New variable", confirmLabel: "Save", style: primaryButton, role: pb.TokenRecord_operator,
		confirm: func(r *request) (confirmation, error) {
			return confirmation{
				Title:  "Make a variable",
				Effect: "The job NAME may read the one at nomad/jobs/NAME.",
				Item:   &itemForm{AskPath: true, AskKey: true, Namespace: r.user.GetNamespace()},
			}, nil
		},
		perform: addItem,
	}
	addItemAction = &action{
		name: "add-item", label: "Add item", confirmLabel: "Save", role: pb.TokenRecord_operator,
		confirm: func(r *request) (confirmation, error) {
			return confirmation{Title: "Add an item to " + r.formValue("path"), Effect: readersEffect, Item: &itemForm{AskKey: true}}, nil
		},
		perform: addItem,
	}
	editItemAction = &action{
		name: "edit-item", label: "Show or edit", confirmLabel: "Save", role: pb.TokenRecord_operator,
		confirm: confirmEditItem,
		perform: putItem,
	}
	removeItemAction = &action{
		name: "remove-item", label: "Remove", style: dangerButton, role: pb.TokenRecord_operator,
		confirm: func(r *request) (confirmation, error) {
			title := fmt.Sprintf("Remove %s from %s?", r.formValue("key"), r.formValue("path"))
			return confirmation{Title: title, Effect: "`muster var revert` can bring it back. " + readersEffect}, nil
		},
		perform: removeItem,
	}
	deleteVariableAction = &action{
		name: "delete-variable", label: "Delete", style: dangerButton, role: pb.TokenRecord_operator,
		confirm: confirmText("path", "Delete %s?", "All of its items and versions are gone for good. A task whose template needs it cannot start."),
		perform: deleteVariable,
	}
)

// itemForm is the part of a dialog that asks for an item of a variable.
type itemForm struct {
	AskPath, AskKey  bool
	Namespace, Value string
}

func (r *request) targetVariable() *pb.VariableRef {
	return &pb.VariableRef{Namespace: r.formValue("namespace"), Path: r.formValue("path"), RequestId: r.requestID()}
}

func confirmEditItem(r *request) (confirmation, error) {
	v, err := r.control.GetVariable(r.ctx, r.targetVariable())
	if err != nil {
		return confirmation{}, err
	}
	key := r.formValue("key")
	return confirmation{
		Title:  fmt.Sprintf("%s of %s", key, v.Path),
		Effect: "If it changes: " + strings.ToLower(readersEffect[:1]) + readersEffect[1:],
		Item:   &itemForm{Value: v.Items[key]},
	}, nil
}

// addItem replaces no value, since the user has not seen it.
func addItem(r *request) (reply, error) {
	v, err := r.control.GetVariable(r.ctx, r.targetVariable())
	if err != nil && status.Code(err) != codes.NotFound {
		return reply{}, err
	}
	if value, exists := v.GetItems()[r.formValue("key")]; exists && value != r.formValue("value") {
		return reply{}, status.Errorf(codes.AlreadyExists, "%s has an item %s already; edit it on the variable's page", v.Path, r.formValue("key"))
	}
	return putItem(r)
}

func putItem(r *request) (reply, error) {
	key, value := r.formValue("key"), r.formValue("value")
	// A browser gives every line of a field the same ending, so a value that was only looked at may come back otherwise.
	if v, err := r.control.GetVariable(r.ctx, r.targetVariable()); err == nil {
		if old, exists := v.Items[key]; exists && lineEndings.Replace(old) == lineEndings.Replace(value) {
			return reply{Message: fmt.Sprintf("%s: %s is unchanged", v.Path, key)}, nil
		}
	}
	v, err := r.control.PutVariable(r.ctx, &pb.PutVariableRequest{Variable: r.targetVariable(), Items: map[string]string{key: value}})
	if err != nil {
		return reply{}, err
	}
	return reply{Message: fmt.Sprintf("%s: %s saved", v.Path, key), Location: link("variables", v.Namespace, v.Path)}, nil
}

var lineEndings = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func removeItem(r *request) (reply, error) {
	key := r.formValue("key")
	v, err := r.control.PutVariable(r.ctx, &pb.PutVariableRequest{Variable: r.targetVariable(), RemoveItems: []string{key}})
	return reply{Message: fmt.Sprintf("%s: %s removed", v.GetPath(), key)}, err
}

func deleteVariable(r *request) (reply, error) {
	_, err := r.control.DeleteVariable(r.ctx, r.targetVariable())
	return reply{Message: r.formValue("path") + ": deleted", Location: "/variables"}, err
}
